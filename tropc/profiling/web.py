"""Time a wasm bundle in wasmtime. A second module calls it and reads the clock, so no time is Python's."""

from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np
import wasmtime

from tropc.profiling.draft import Draft
from tropc.runtime.manifest import Manifest
from tropc.runtime.threads import CONTEXT_BYTES
from tropc.runtime.timing import repeated, summary
from tropc.runtime.wasm import WasmDevice

_MOST_RUNS_AT_ONCE, _SECONDS_AT_ONCE = 100, 0.005
# `time` makes `calls` calls in each of its runs, each of the next `layers` layers. It stores the clock before
# each call, and after the last.
_STOPWATCH = """(module
  (import "wasi_snapshot_preview1" "clock_time_get" (func $clock (param i32 i64 i32) (result i32)))
  (import "model" "invoke_layers" (func $invoke (param i32 i32 i32 i32 i32) (result i32)))
  (import "model" "memory" (memory 0))
  (export "memory" (memory 0))
  (func $read_clock (param $to i32) (result i32)
    (drop (call $clock (i32.const 1) (i64.const 0) (local.get $to)))
    (i32.add (local.get $to) (i32.const 8)))
  (func (export "time") (param $context i32) (param $inputs i32) (param $outputs i32) (param $stamps i32)
                        (param $runs i32) (param $calls i32) (param $layers i32) (local $call i32)
    (loop $each_run
      (local.set $call (i32.const 0))
      (loop $each_call
        (local.set $stamps (call $read_clock (local.get $stamps)))
        (drop (call $invoke (local.get $context) (i32.mul (local.get $call) (local.get $layers))
                            (local.get $layers) (local.get $inputs) (local.get $outputs)))
        (local.set $call (i32.add (local.get $call) (i32.const 1)))
        (br_if $each_call (i32.lt_u (local.get $call) (local.get $calls))))
      (br_if $each_run (local.tee $runs (i32.sub (local.get $runs) (i32.const 1)))))
    (drop (call $read_clock (local.get $stamps)))))"""


class _Stopwatch:
    """For one sample, which `inputs` hold."""

    def __init__(self, manifest: Manifest, library: bytes, inputs: Sequence[np.ndarray]) -> None:
        self.layers, tensors = len(manifest.layers) + 1, len(manifest.inputs + manifest.outputs)
        sizes = [CONTEXT_BYTES, 4 * tensors, 8 * (_MOST_RUNS_AT_ONCE * self.layers + 1)]
        self._model = model = WasmDevice(manifest, library).new_instance(sizes)
        model.run(1, [*inputs, *(np.empty(tensor.shape, tensor.dtype) for tensor in manifest.outputs)])
        (context, _), (pointers, table), (stamps, self._stamps) = model.spare
        table.view(np.uint32)[:] = [tensor.address for tensor in model.tensors]
        model.call("init", context, model.arena.address, manifest.arena_bytes, 1, 1)
        self._places = context, pointers, pointers + 4 * len(inputs), stamps

        store, linker = model.store, wasmtime.Linker(model.store.engine)
        store.set_wasi(wasmtime.WasiConfig())
        linker.define_wasi()
        linker.define(store, "model", "invoke_layers", model.exports[f"{manifest.name}_invoke_layers"])
        linker.define(store, "model", "memory", model.exports["memory"])
        time = linker.instantiate(store, wasmtime.Module(store.engine, _STOPWATCH)).exports(store)["time"]
        assert isinstance(time, wasmtime.Func)
        self._time = time

    def _seconds(self, runs: int, calls: int, layers: int) -> np.ndarray:
        self._time(self._model.store, *self._places, runs, calls, layers)
        return np.diff(self._stamps.view(np.int64)[: runs * calls + 1]).reshape(runs, calls) / 1e9

    def timer(self, calls: int, layers: int, batch: int = 1) -> Callable[[], np.ndarray]:
        """It gives a few runs, with the seconds of each call in a row. A batch runs sample by sample."""
        clock = np.median(self._seconds(_MOST_RUNS_AT_ONCE, 1, 0))
        most = min(_MOST_RUNS_AT_ONCE, 1 + int(_SECONDS_AT_ONCE / self._seconds(1, calls, layers).sum()))
        samples = max(1, most // batch) * batch

        def some_runs() -> np.ndarray:
            parts = [self._seconds(min(most, samples - n), calls, layers) for n in range(0, samples, most)]
            return np.maximum(np.concatenate(parts) - clock, 0).reshape(-1, batch, calls).sum(1)

        return some_runs


def measure_in_wasmtime(draft: Draft, library: bytes, inputs: Sequence[np.ndarray], seconds: float) -> None:
    """`inputs` hold one sample."""
    stopwatch = _Stopwatch(draft.manifest, library, inputs)
    timers = (
        stopwatch.timer(1, stopwatch.layers, draft.profile["batch"]),
        stopwatch.timer(stopwatch.layers, 1),
    )
    turns = repeated(lambda: [timer() for timer in timers], len(timers) * seconds)
    whole, by_layer = map(np.concatenate, zip(*turns, strict=True))
    draft.profile["time"] = asdict(summary(whole[:, 0].tolist()))
    draft.add_layer_times(by_layer)
    draft.ran_on(threads=1)
    draft.note("Timed in wasmtime. A browser's engine differs.")
    draft.note("No add+max limit and no measured energy: those are for machine code.")
