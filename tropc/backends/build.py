"""From a graph to the files of a bundle, for a CPU. `cuda/build.py` does the same for a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tropc.backends.audit import Audit, audit_library
from tropc.backends.glue import ENTRY_POINTS, bundle_files, c_sources
from tropc.backends.link import link
from tropc.backends.symbols import Symbols
from tropc.backends.targets import Target
from tropc.ir.graph import Graph
from tropc.ir.program import Layer, kernels_of
from tropc.passes.lower import lower
from tropc.passes.pack_constants import pack_constants
from tropc.passes.plan_memory import plan_memory
from tropc.passes.words import in_words
from tropc.runtime.manifest import Tensor
from tropc.runtime.toolchain import write_blob


@dataclass(frozen=True)
class Built:
    """`schedules` and `kernels` have an entry for each of the graph's layers."""

    architecture: str
    instruction_sets: list[str]
    arena_bytes: int
    weight_bytes: int
    schedules: list[str | None]
    kernels: list[list[str]]
    multiplying: list[str]
    audit: Audit


def build_for_cpu(
    graph: Graph, name: str, target: Target, inputs: Sequence[Tensor], outputs: Sequence[Tensor], folder: Path
) -> Built:
    from tropc.backends.codegen import write_object  # TVM takes seconds to load, so refusals come first

    encoded = in_words(graph, target.unit)
    program, constants = pack_constants(lower(encoded, target.unit))
    arena, symbols, sets = plan_memory(program), Symbols(name, program), target.instruction_sets
    objects = {f"{each.name}.o": each for each in sets}
    for file, instruction_set in objects.items():
        write_object(symbols.functions(instruction_set), target.triple, instruction_set, folder / file)
    for file, text in c_sources(name, target, inputs, outputs, program, symbols, constants, arena).items():
        (folder / file).write_text(text)
    write_blob(folder, "weights", constants.block)
    library, archive, *_ = bundle_files(name)
    link(folder, ENTRY_POINTS, list(objects), target, library, archive)
    layers: list[list[Layer]] = [[] for _ in graph.layers()]
    for number, lowered in zip(graph.layer_numbers(encoded.operations), program.layers, strict=True):
        layers[number].append(lowered)
    return Built(
        architecture=target.architecture,
        instruction_sets=[each.name for each in sets],
        arena_bytes=arena.size,
        weight_bytes=len(constants.block),
        schedules=[next(filter(None, (part.schedule for part in parts)), None) for parts in layers],
        kernels=[
            [symbols.of(kernel, each) for each in sets for part in parts for kernel in kernels_of(part.steps)]
            for parts in layers
        ],
        multiplying=[
            symbol for each in sets for symbol, kernel in symbols.functions(each).items() if kernel.multiplies
        ],
        audit=audit_library((folder / library).read_bytes()),
    )
