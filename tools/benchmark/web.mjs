// Times what web.py left in a folder, in turn and round after round, and prints the median seconds of each.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const ROUNDS = 11;
const SLICE_MS = 5;
const WARM_UP_MS = 300; // the engine starts with quickly compiled code, and replaces what proves hot

const [folder, peerFolder] = process.argv.slice(2);
const ort = createRequire(join(peerFolder, "package.json"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const read = (file) => readFile(join(folder, file));
const input = new Float32Array(Uint8Array.from(await read("input.bin")).buffer);

const calls = { limit: (await WebAssembly.instantiate(await read("limit.wasm"))).instance.exports.probe };
const loaderOf = (precision) => import(pathToFileURL(join(folder, precision, "net", "net.mjs")));
for (const precision of ["fp32", "int16", "int8"]) {
  const network = await (await loaderOf(precision)).load();
  calls[precision] = () => network.run(input);
  const result = network.run(input);
  if (precision === "fp32") calls.into = () => network.runInto(result, input);
}

// The same bundle, with the loader's choice of a build ignored.
const { instantiate } = WebAssembly;
WebAssembly.instantiate = async (module) => ({
  exports: { ...(await instantiate(module)).exports, net_force_set() {} },
});
const usual = await (await loaderOf("fp32")).load();
WebAssembly.instantiate = instantiate;
calls.usual = () => usual.run(input);

for (const model of ["portable", "ordinary"]) {
  const session = await ort.InferenceSession.create(await read(`${model}.onnx`), { logSeverityLevel: 3 });
  const feeds = { x: new ort.Tensor(input, usual.inputs[0].shape) };
  calls[model] = async () => (await session.run(feeds)).y.data;
}

const [ours, theirs] = [calls.fp32(), await calls.portable()];
assert.equal(ours.length, theirs.length);
assert.ok(ours.every((value, index) => Math.abs(value - theirs[index]) <= 1e-3 + 1e-4 * Math.abs(value)));

async function secondsPerCall(call, milliseconds) {
  const start = performance.now();
  let count = 0;
  do {
    const result = call();
    if (result instanceof Promise) await result;
    count++;
  } while (performance.now() - start < milliseconds);
  return (performance.now() - start) / count / 1e3;
}

for (const call of Object.values(calls)) await secondsPerCall(call, WARM_UP_MS);
const samples = Object.entries(calls).map(([name, call]) => ({ name, call, seconds: [] }));
for (let round = 0; round < ROUNDS; round++) {
  for (const { call, seconds } of samples) seconds.push(await secondsPerCall(call, SLICE_MS));
}
const medians = samples.map(({ name, seconds }) => [name, seconds.sort((a, b) => a - b)[ROUNDS >> 1]]);
console.log(JSON.stringify(Object.fromEntries(medians)));
