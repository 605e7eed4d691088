"""From an ONNX file to a bundle."""

import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

from tropc.backends.audit import Audit, audit_library
from tropc.backends.glue import ENTRY_POINTS, c_sources
from tropc.backends.link import link
from tropc.backends.selection import NATIVE, select_target
from tropc.backends.symbols import Symbols
from tropc.backends.targets import Target
from tropc.description import describe_layer, describe_near_misses, describe_port, group_layers
from tropc.errors import CheckFailedError, TropcError
from tropc.frontend.shapes import ShapeOption
from tropc.ir.counts import count
from tropc.ir.graph import Graph
from tropc.ir.program import Program, kernels_of
from tropc.naming import bundle_name
from tropc.passes.lower import lower
from tropc.passes.pack_constants import pack_constants
from tropc.passes.plan_memory import plan_memory
from tropc.pipeline import load_graph
from tropc.publishing import check_destination, publish
from tropc.runtime.manifest import FILE_NAME, Manifest, digest, write_manifest
from tropc.version import __version__

PRECISIONS = ("fp32",)


def _bundle_files(name: str) -> list[str]:
    return [f"lib{name}.so", f"lib{name}.a", f"{name}.h", "example.c", "CMakeLists.txt"]


def _layers(graph: Graph, program: Program, symbols: Symbols, target: Target) -> list[dict[str, Any]]:
    layers, lowered = [], dict(zip(graph.operations, program.layers, strict=True))
    for ops in group_layers(graph):
        kernels = [kernel for op in ops for kernel in kernels_of(lowered[op].steps)]
        names = [symbols.of(kernel, each) for each in target.instruction_sets for kernel in kernels]
        schedule = next((lowered[op].schedule for op in ops if lowered[op].schedule), None)
        layers.append(describe_layer(ops) | {"schedule": schedule, "kernels": list(dict.fromkeys(names))})
    return layers


def _require_clean(audit: Audit, multiplying: list[str], layers: list[dict[str, Any]]) -> None:
    if failed := audit.failures(multiplying, layers):
        raise CheckFailedError(
            "the audit found code that may multiply, so no bundle was written. This is a fault in tropc:\n"
            + "\n".join(f"  {audit.explain(name)}" for name in failed)
        )


def _build(graph: Graph, name: str, target: Target, precision: str, folder: Path) -> Manifest:
    from tropc.backends.codegen import write_object  # TVM takes seconds to load, so refusals come first

    program, constants = pack_constants(lower(graph, target.unit))
    arena, symbols = plan_memory(program), Symbols(name, program)
    inputs, outputs = ([describe_port(port) for port in ports] for ports in (graph.inputs, graph.outputs))

    objects = {f"{each.name}.o": each for each in target.instruction_sets}
    for file, instruction_set in objects.items():
        write_object(symbols.functions(instruction_set), target.triple, instruction_set, folder / file)
    for file, text in c_sources(name, target, inputs, outputs, program, symbols, constants, arena).items():
        (folder / file).write_text(text)
    (folder / "weights.bin").write_bytes(constants.block)
    library, archive, *_ = files = _bundle_files(name)
    link(folder, ENTRY_POINTS, list(objects), target, library, archive)

    layers = _layers(graph, program, symbols, target)
    multiplying = [
        symbol
        for instruction_set in target.instruction_sets
        for symbol, kernel in symbols.functions(instruction_set).items()
        if kernel.multiplies
    ]
    _require_clean(audit_library((folder / library).read_bytes()), multiplying, layers)
    manifest = Manifest(
        name=name,
        compiler=f"tropc {__version__}",
        target=target.name,
        cpu=target.cpu,
        architecture=target.architecture,
        instruction_sets=[each.name for each in target.instruction_sets],
        precision=precision,
        inputs=inputs,
        outputs=outputs,
        arena_bytes=arena.size,
        weight_bytes=len(constants.block),
        layers=layers,
        near_misses=describe_near_misses(graph),
        totals=count(graph.operations),
        multiplication_free=not multiplying,
        multiplying_kernels=multiplying,
        source_weights=graph.source_weights,
        files={file: digest((folder / file).read_bytes()) for file in files},
    )
    write_manifest(manifest, folder)
    return manifest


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
) -> Manifest:
    """Compile an ONNX file into the folder `output`, by default one named after the bundle.

    `shape` fixes symbolic input sizes, as {"x": (1, 3, 32, 32)} or "x=1,3,32,32".
    """
    if not isinstance(model, str | PathLike):
        raise TropcError(
            f"compile takes the path of an ONNX file, not a {type(model).__name__}; save or export it first"
        )
    if precision not in PRECISIONS:
        raise TropcError(
            f"--precision: {precision!r} is not available. The precisions are {', '.join(PRECISIONS)}."
        )
    name = bundle_name(name, Path(model).stem)
    chosen, graph = select_target(target, cpu, host), load_graph(model, shape)
    folder, files = Path(name if output is None else output), [*_bundle_files(name), FILE_NAME]
    try:
        check_destination(folder, files)
        with tempfile.TemporaryDirectory(prefix="tropc-") as work:
            manifest = _build(graph, name, chosen, precision, Path(work))
            publish(Path(work), files, folder)
    except OSError as error:
        raise TropcError(f"cannot write the bundle {folder}: {error}") from error
    return manifest
