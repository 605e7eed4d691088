"""From an ONNX file to a bundle."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from tropc.backends.accessories import accessory_files, write_accessories
from tropc.backends.build import Built, build_for_cpu
from tropc.backends.cuda import host as cuda_host
from tropc.backends.cuda.build import build_for_gpu
from tropc.backends.exception_hook import keeping_exception_hook
from tropc.backends.half_targets import with_half_arithmetic
from tropc.backends.platforms import PLATFORMS
from tropc.backends.selection import NATIVE, select_target
from tropc.backends.targets import GpuTarget, Target
from tropc.description import describe_layers, describe_near_misses, describe_port
from tropc.errors import OUT_OF_MEMORY, CheckFailedError, TropcError
from tropc.frontend.shapes import ShapeOption
from tropc.ir.counts import count
from tropc.ir.graph import Graph
from tropc.naming import bundle_name, check_name_is_free
from tropc.pipeline import load_approximated
from tropc.precision.options import InputRange, Numerics
from tropc.publishing import check_destination, publish
from tropc.runtime.manifest import FILE_NAME, Manifest, digest, write_manifest
from tropc.samples import Samples
from tropc.tuning.device import Build
from tropc.tuning.file import read_if_there, read_tuning
from tropc.tuning.options import checked_measuring, tuning_file
from tropc.tuning.session import Progress, tune_into, with_tuning
from tropc.version import __version__


def _layers(graph: Graph, built: Built) -> list[dict[str, Any]]:
    layers = describe_layers(graph, built.encoded, built.shortcuts)
    return [
        layer | {"schedule": schedule, "kernels": list(dict.fromkeys(kernels))}
        for layer, schedule, kernels in zip(layers, built.schedules, built.kernels, strict=True)
    ]


def _require_clean(built: Built, layers: list[dict[str, Any]], tuning: dict[str, Any] | None) -> None:
    if failed := built.audit.failures(built.multiplying, layers):
        raise CheckFailedError(
            "the audit found code that may multiply, so no bundle was written. This is a fault in tropc:\n"
            + "\n".join(f"  {built.audit.explain(name)}" for name in failed)
            + (
                "\nThe tuning file chose some kernels: try --no-tuning."
                if tuning and tuning["layers"]
                else ""
            )
        )


def _bundle_files(name: str, target: Target | GpuTarget) -> list[str]:
    if isinstance(target, GpuTarget):
        return cuda_host.bundle_files(name) + accessory_files(target)
    check_name_is_free(name, target.system)
    return PLATFORMS[target.system].files(name, target) + accessory_files(target)


def _build(
    graph: Graph,
    name: str,
    target: Target | GpuTarget,
    precision: str,
    accuracy: dict[str, Any] | None,
    folder: Path,
    tuning: dict[str, Any] | None = None,
) -> Manifest:
    inputs, outputs = ([describe_port(port) for port in ports] for ports in (graph.inputs, graph.outputs))
    if isinstance(target, GpuTarget):
        built = build_for_gpu(graph, name, target, inputs, outputs, folder)
    else:
        built = build_for_cpu(graph, name, target, inputs, outputs, folder)
    layers = _layers(graph, built)
    _require_clean(built, layers, tuning)
    write_accessories(target, folder)
    cpu_side = target.host if isinstance(target, GpuTarget) else target
    manifest = Manifest(
        name=name,
        compiler=f"tropc {__version__}",
        target=target.name,
        cpu=target.cpu,
        architecture=built.architecture,
        instruction_sets=built.instruction_sets,
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        arena_bytes=built.arena_bytes,
        weight_bytes=built.weight_bytes,
        layers=layers,
        near_misses=describe_near_misses(graph),
        totals=count(graph.operations),
        multiplication_free=not built.multiplying,
        multiplying_kernels=built.multiplying,
        source_weights=graph.source_weights,
        files={file: digest((folder / file).read_bytes()) for file in _bundle_files(name, target)},
        accuracy=accuracy,
        system=cpu_side.system,
        libraries=PLATFORMS[cpu_side.system].libraries(name, cpu_side),
        vector_bytes=built.vector_bytes,
        copies_outputs=built.copies_outputs,
        footprint=built.footprint,
        tuning=tuning,
    )
    write_manifest(manifest, folder)
    return manifest


def trial_builder(name: str, precision: str = "fp32") -> Build:
    """Builds and audits bundles that are only timed."""
    return lambda graph, target, folder: _build(graph, name, target, precision, None, folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TropcError(f"cannot write the bundle {folder}: {error}") from error


def write_bundle(
    graph: Graph,
    name: str,
    target: Target | GpuTarget,
    folder: Path,
    precision: str = "fp32",
    accuracy: dict[str, Any] | None = None,
    tuning: dict[str, Any] | None = None,
) -> Manifest:
    files = [*_bundle_files(name, target), FILE_NAME]
    with _writing(folder), tempfile.TemporaryDirectory(prefix="tropc-") as work:
        manifest = _build(graph, name, target, precision, accuracy, Path(work), tuning)
        publish(Path(work), files, folder)
    return manifest


@keeping_exception_hook()
def compile(
    model: str | PathLike[str],
    target: str = NATIVE,
    *,
    cpu: str | None = None,
    host: str | None = None,
    output: str | PathLike[str] | None = None,
    name: str | None = None,
    shape: ShapeOption = None,
    precision: str = "fp32",
    calibrate: Samples | None = None,
    input_range: InputRange | None = None,
    mul_free: bool = False,
    tune: bool = False,
    device: str | None = None,
    tune_seconds: float | None = None,
    tuning: str | PathLike[str] | None = None,
    no_tuning: bool = False,
    progress: Progress = lambda _: None,
) -> Manifest:
    """Compile an ONNX file into the folder `output`, by default one named after the bundle.

    `shape` fixes symbolic input sizes, as {"x": (1, 3, 32, 32)} or "x=1,3,32,32". An integer `precision`
    needs `calibrate` (a file of samples, an array, or arrays by name) or `input_range`, as (0, 1) or "0:1".

    `tune` times layouts and tiles on `device` for up to `tune_seconds`, and tells `progress` how it goes. The
    winners go into the file `tuning`, by default beside the model, which later compiles read.
    """
    if not isinstance(model, str | PathLike):
        raise TropcError(
            f"compile takes the path of an ONNX file, not a {type(model).__name__}; save or export it first"
        )
    numerics = Numerics.of(precision, calibrate, input_range, mul_free)
    name = bundle_name(name, Path(model).stem)
    chosen = select_target(target, cpu, host)
    if precision == "fp16":
        chosen = with_half_arithmetic(chosen)
    folder = Path(name if output is None else output)
    with _writing(folder):  # before the calibration, which can take minutes
        check_destination(folder, [*_bundle_files(name, chosen), FILE_NAME])
    choices = tuning_file(model, tuning, tune=tune, no_tuning=no_tuning)
    measuring = checked_measuring(choices, chosen, tune, device, tune_seconds)
    stored = (read_if_there if tune else read_tuning)(choices) if choices else {}
    try:
        graph, accuracy = load_approximated(model, shape, numerics)
        if measuring:
            ranges, build = accuracy["input_ranges"] if accuracy else None, trial_builder(name, precision)
            with _writing(folder):
                stored = tune_into(graph, measuring, precision, ranges, build, progress)
        tuned = None
        if choices:
            graph, tuned = with_tuning(choices.name, stored, graph, chosen, precision)
        return write_bundle(graph, name, chosen, folder, precision, accuracy, tuned)
    except MemoryError as error:
        raise TropcError(f"{model}: {OUT_OF_MEMORY}") from error
