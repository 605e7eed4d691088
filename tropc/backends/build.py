"""From a graph to the files of a bundle, for a CPU. `cuda/build.py` does the same for a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tropc.backends.audit import Audit, audit_library
from tropc.backends.calls import Calls
from tropc.backends.cortex_m.footprint import footprint
from tropc.backends.denormals import may_flush, scalar_builds
from tropc.backends.glue import ENTRY_POINTS, c_sources
from tropc.backends.platforms import PLATFORMS
from tropc.backends.platforms.linking import Linking, Slice
from tropc.backends.symbols import Symbols
from tropc.backends.targets import InstructionSet, Target
from tropc.errors import TropcError
from tropc.ir.graph import Graph
from tropc.ir.program import Kernel, Layer, Program, kernels_of
from tropc.ir.work import Shortcuts
from tropc.passes.lower import lower
from tropc.passes.pack_constants import Constants, pack_constants
from tropc.passes.partition import Sharing, partition
from tropc.passes.plan_memory import Arena, plan_memory
from tropc.passes.sample_blocks import BLOCK, MOST_GROWTH, in_blocks
from tropc.passes.share_literals import share_literals
from tropc.passes.stencils.work import stencil_windows
from tropc.passes.words import in_words
from tropc.runtime.manifest import Tensor
from tropc.runtime.toolchain import write_blob

# Offsets are signed. A stack, the tensors' descriptions and their alignment need a little too.
_ROOM_IN_32_BITS = 2**31 - 2**20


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
    encoded: Graph  # with its operands as the kernels take them
    vector_bytes: list[int]  # of each instruction set
    copies_outputs: bool
    footprint: dict[str, int] | None = None
    shortcuts: Shortcuts | None = None


@dataclass(frozen=True)
class _Lowered:
    """The program for one architecture. `layers` holds the parts of each of the graph's layers."""

    target: Target
    encoded: Graph
    program: Program
    constants: Constants
    arena: Arena
    symbols: Symbols
    layers: list[list[Layer]]
    calls: Calls
    sharing: Sharing

    @cached_property
    def builds(self) -> dict[InstructionSet, dict[str, Kernel]]:
        """The functions of each object file, by their symbols."""
        builds = {each: self.symbols.functions(each) for each in self.target.instruction_sets}
        for each in scalar_builds(self.target):
            builds[each] = {name: k for name, k in self.symbols.functions(each).items() if may_flush(k)}
        return builds

    def kernels(self, layer: int) -> list[str]:
        return [
            symbol
            for each, functions in self.builds.items()
            for part in self.layers[layer]
            for kernel in kernels_of(part.steps)
            if (symbol := self.symbols.of(kernel, each)) in functions
        ]

    def multiplying(self) -> list[str]:
        return [
            symbol
            for functions in self.builds.values()
            for symbol, kernel in functions.items()
            if kernel.multiplies
        ]


def _packed(encoded: Graph, target: Target) -> tuple[Program, Constants]:
    """With blocks of samples, if they pay, and find most of their weights already packed."""

    def lowered(graph: Graph, like: Program | None = None) -> Program:
        program = lower(graph, target.unit, like)
        # A microcontroller has no registers to spare for what would be loaded.
        return program if target.unit.core else share_literals(program)

    program = lowered(encoded)
    plain = pack_constants(program)
    block = None if target.unit.core or target.misaligned_tensors == "copied" else in_blocks(encoded)
    if block is None:
        return plain
    both = pack_constants(replace(program, block=lowered(block, like=program)))
    return both if len(both[1].block) <= MOST_GROWTH * len(plain[1].block) else plain


def _lower(graph: Graph, name: str, target: Target) -> _Lowered:
    encoded = in_words(graph, target.unit)
    program, constants = _packed(encoded, target)
    program, sharing = partition(program, target.unit) if target.threads else (program, Sharing())
    layers: list[list[Layer]] = [[] for _ in graph.layers()]
    numbers = graph.layer_numbers(encoded.operations)
    for each in filter(None, (program, program.block)):
        for number, lowered in zip(numbers, each.layers, strict=True):
            layers[number].append(lowered)
    arena = plan_memory(program, with_copies=target.misaligned_tensors == "copied")
    symbols = Symbols(name, program)
    calls = Calls(target, program, [*numbers, len(layers)], symbols, constants, arena)
    return _Lowered(target, encoded, program, constants, arena, symbols, layers, calls, sharing)


def _require_addressable(lowered: _Lowered, tensors: Sequence[Tensor]) -> None:
    target = lowered.target
    needed = lowered.arena.size + len(lowered.constants.block) + sum(each.bytes_at(1) for each in tensors)
    if target.address_bits == 32 and needed >= _ROOM_IN_32_BITS:
        others = {"android": "--cpu cortex-a520, which is 64-bit only"}.get(
            target.system, "a 64-bit --target"
        )
        raise TropcError(
            f"--target {target.name}: the weights, the arena and one sample take {needed:,} bytes, "
            f"and 32-bit code has room for 2 GiB. Compile for a smaller --shape, or give {others}."
        )


def _write_slice(
    lowered: _Lowered, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], folder: Path
) -> Slice:
    from tropc.backends.codegen import write_object  # TVM takes seconds to load, so refusals come first

    target, constants = lowered.target, lowered.constants
    folder.mkdir(exist_ok=True)
    objects = {f"{each.name}.o": each for each in lowered.builds}
    for file, instruction_set in objects.items():
        write_object(lowered.builds[instruction_set], target.triple, instruction_set, folder / file)
    sources = c_sources(name, target, inputs, outputs, lowered.calls, lowered.arena, lowered.sharing)
    for file, text in sources.items():
        (folder / file).write_text(text)
    write_blob(folder, "weights", constants.block)
    return Slice(target, folder, ENTRY_POINTS, list(objects))


def build_for_cpu(
    graph: Graph, name: str, target: Target, inputs: Sequence[Tensor], outputs: Sequence[Tensor], folder: Path
) -> Built:
    lowered = [_lower(graph, name, each) for each in target.slices]
    # The architectures share a header, and so the size of their arena.
    arena_bytes = max(each.arena.size for each in lowered)
    lowered = [replace(each, arena=replace(each.arena, size=arena_bytes)) for each in lowered]
    for each in lowered:
        _require_addressable(each, [*inputs, *outputs])
    folders = [folder, *(folder / each.triple for each in target.companions)]
    slices = [
        _write_slice(each, name, inputs, outputs, place) for each, place in zip(lowered, folders, strict=True)
    ]
    platform, first = PLATFORMS[target.system], lowered[0]
    job = Linking(
        name, target, inputs, outputs, arena_bytes, folder, slices, BLOCK if first.program.block else 1
    )
    libraries = platform.libraries(name, target)
    platform.link(job)
    audit = audit_library(*((folder / file).read_bytes() for file in libraries))
    multiplying = list(dict.fromkeys(symbol for each in lowered for symbol in each.multiplying()))
    return Built(
        architecture=target.architecture,
        instruction_sets=[each.name for each in target.instruction_sets],
        arena_bytes=arena_bytes,
        weight_bytes=len(first.constants.block),
        schedules=[next(filter(None, (part.schedule for part in parts)), None) for parts in first.layers],
        kernels=[
            [symbol for each in lowered for symbol in each.kernels(layer)]
            for layer in range(len(first.layers))
        ],
        multiplying=multiplying + audit.multiplying_routines(multiplying),
        audit=audit,
        footprint=footprint(job, libraries[0], audit) if target.unit.core else None,
        encoded=first.encoded,
        shortcuts=stencil_windows(first.encoded, first.program, target.unit),
        copies_outputs=bool(first.program.closing.steps),
        vector_bytes=[each.unit.bytes for each in target.instruction_sets],
    )
