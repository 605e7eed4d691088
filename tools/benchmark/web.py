"""Under node: wasm bundles beside onnxruntime-web, and beside the engine's own add+max limit."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
import wasmtime

from tools.benchmark.compiled import compile_workload
from tools.benchmark.timing import microseconds
from tools.benchmark.workloads import STANDARD, Workload
from tools.markdown import print_table
from tropc.frontend.operators import attach_functions
from tropc.profiling.limit import CHAINS

PEER = "onnxruntime-web@1.31.1"
PEER_FOLDER = Path(__file__).parents[2] / "build" / "web-peer"
_LANES, _PROBE_ROUNDS = 4, 20_000
_INPUT_RANGE = (-5, 5)


def _limit_probe() -> bytes:
    """Each add takes its own chain's result, so that the engine can hoist none out of the loop."""
    chains = [f"$c{number}" for number in range(CHAINS)]
    locals_ = "".join(f"(local {name} v128)" for name in ("$x", "$w", *chains))
    start = "".join(
        f"(local.set {name} (v128.load (i32.const {16 * n})))" for n, name in enumerate(("$x", "$w", *chains))
    )
    pairs = "".join(
        f"(local.set {c} (f32x4.pmax (local.get $x) (f32x4.add (local.get {c}) (local.get $w))))"
        for c in chains
    )
    end = "".join(f"(v128.store (i32.const {16 * n}) (local.get {c}))" for n, c in enumerate(chains))
    return bytes(
        wasmtime.wat2wasm(f"""(module (memory 1) (func (export "probe") (local $rounds i32) {locals_} {start}
            (local.set $rounds (i32.const {_PROBE_ROUNDS}))
            (loop {pairs} (br_if 0 (local.tee $rounds (i32.sub (local.get $rounds) (i32.const 1)))))
            {end}))""")
    )


def _measure(workload: Workload) -> dict[str, Any]:
    print(f"measuring {workload.name}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compile_workload(workload, folder / "fp32", "wasm")
        for precision in ("int16", "int8"):
            compile_workload(
                workload, folder / precision, "wasm", precision=precision, input_range=_INPUT_RANGE
            )
        onnx.save(attach_functions(workload.onnx()), folder / "portable.onnx")
        onnx.save(workload.ordinary_onnx(), folder / "ordinary.onnx")
        workload.inputs()[0].tofile(folder / "input.bin")
        (folder / "limit.wasm").write_bytes(_limit_probe())
        command = ["node", str(Path(__file__).with_suffix(".mjs")), name, str(PEER_FOLDER)]
        return json.loads(subprocess.check_output(command))


def web_section(_: argparse.Namespace) -> None:
    install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", str(PEER_FOLDER), PEER]
    subprocess.run(install, check=True)
    results = list(map(_measure, STANDARD))
    limits = [_PROBE_ROUNDS * CHAINS * _LANES / seconds["limit"] for seconds in results]
    times = {
        "tropc": "fp32",
        "tropc, with runInto": "into",
        "tropc, without the split build": "usual",
        "tropc, int16": "int16",
        "tropc, int8": "int8",
        "onnxruntime-web": "portable",
        "onnxruntime-web, ordinary layers": "ordinary",
    }
    rows = [[label, *(microseconds(seconds[key]) for seconds in results)] for label, key in times.items()]
    for label, key in (("", "fp32"), (", without the split build", "usual")):
        shares = (w.pairs / s[key] / limit for w, s, limit in zip(STANDARD, results, limits, strict=True))
        rows.append([f"Times onnxruntime-web{label}", *(f"{s['portable'] / s[key]:.1f}" for s in results)])
        rows.append([f"Share of the limit{label}", *(f"{share:.0%}" for share in shares)])
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    title = (
        f"Microseconds per call under node {node}, with {PEER}. The limit: {max(limits) / 1e9:.1f} G pairs/s"
    )
    print_table(title, ["", *(workload.name for workload in STANDARD)], rows)
