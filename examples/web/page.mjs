import { SIDE, imageOf } from "./digit.mjs";

const COMPILE = "tropc compile examples/mnist.onnx --target wasm -o examples/web/mnist";
const [pad, seen, digit, chances, status, clear] = ["pad", "seen", "digit", "chances", "status", "clear"].map(
  (id) => document.getElementById(id),
);
const bars = Array.from({ length: 10 }, () =>
  chances.appendChild(document.createElement("li")).appendChild(document.createElement("progress")),
);
const strokes = [];

function paint() {
  const pen = pad.getContext("2d");
  pen.clearRect(0, 0, pad.width, pad.height);
  Object.assign(pen, { lineCap: "round", lineJoin: "round", lineWidth: pad.width / 20 });
  pen.strokeStyle = getComputedStyle(pad).color;
  pen.beginPath();
  for (const stroke of strokes) {
    pen.moveTo(stroke[0][0] - 0.01, stroke[0][1]); // a line of no length would leave no dot
    for (const point of stroke) pen.lineTo(...point);
  }
  pen.stroke();
}

function showSeen(image) {
  const pixels = new ImageData(SIDE, SIDE);
  image.forEach((ink, pixel) => pixels.data.set([255 * ink, 255 * ink, 255 * ink, 255], 4 * pixel));
  seen.getContext("2d").putImageData(pixels, 0, 0);
}

function read(network) {
  const image = imageOf(strokes);
  const scores = network.run(image);
  const best = Math.max(...scores);
  const weights = scores.map((score) => Math.exp(score - best));
  const total = weights.reduce((a, b) => a + b);
  showSeen(image);
  digit.value = scores.indexOf(best);
  bars.forEach((bar, index) => (bar.value = weights[index] / total));
}

function reset() {
  strokes.length = 0;
  paint();
  showSeen(new Float32Array(SIDE * SIDE));
  digit.value = "";
  for (const bar of bars) bar.value = 0;
}

function listen(network) {
  let drawing = null; // the pointer that is down, so that a second finger draws nothing

  function extend(event) {
    if (event.pointerId !== drawing) return;
    const scale = pad.width / pad.clientWidth;
    strokes.at(-1).push([event.offsetX * scale, event.offsetY * scale]);
    paint();
    read(network);
  }

  pad.addEventListener("pointerdown", (event) => {
    if (drawing !== null || event.button !== 0) return;
    drawing = event.pointerId;
    pad.setPointerCapture(drawing);
    strokes.push([]);
    extend(event);
  });
  pad.addEventListener("pointermove", extend);
  for (const ending of ["pointerup", "pointercancel"]) {
    pad.addEventListener(ending, (event) => {
      if (event.pointerId === drawing) drawing = null;
    });
  }
  clear.addEventListener("click", () => {
    drawing = null;
    reset();
  });
}

reset();
try {
  const { load } = await import("./mnist/mnist.mjs");
  listen(await load());
  status.textContent = "Draw with a mouse, a pen or a finger, at any size.";
} catch (error) {
  status.className = "failed";
  status.textContent = `${error.message}\nCompile the model, and reload:\n${COMPILE}`;
}
