"""The host side of a CUDA bundle: the tables that drive the launcher, and the libraries that hold both."""

from collections.abc import Sequence
from pathlib import Path

from tropc.backends import glue
from tropc.backends.cuda.module import POINTER_ALIGNMENT, STATUS_WORD, Launch, Module
from tropc.backends.link import link
from tropc.backends.targets import INTEGRATED_GPUS, GpuTarget
from tropc.ir.program import Program
from tropc.ir.view import Buffer
from tropc.passes.pack_constants import Constants
from tropc.passes.plan_memory import Arena
from tropc.runtime.cuda.images import KERNELS_FILE, LAUNCHER_FILE, capability, image_symbol, weights_symbol
from tropc.runtime.manifest import Tensor
from tropc.runtime.toolchain import stub_library, write_blob

# A caller who cycles through this many sets of tensors pays for no update of a graph.
KEPT_GRAPHS = 8
# Before glibc 2.34, dlopen is in libdl. That brings in libc, for the two calls that C compilers make up.
_SYSTEM_FUNCTIONS = ("dlopen", "dlsym", "memcpy", "memset")


def bundle_files(name: str) -> list[str]:
    return [*glue.bundle_files(name), KERNELS_FILE, LAUNCHER_FILE]


def _row(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _image_row(name: str, image: str) -> str:
    machine_code = "BOARD_MACHINE_CODE" if image in INTEGRATED_GPUS else "MACHINE_CODE"
    kind = machine_code if image.startswith("sm_") else "PTX"
    return _row(glue.c_string(image), image_symbol(name, image), capability(image), kind)


def _argument_rows(program: Program, module: Module, constants: Constants, arena: Arena) -> list[str]:
    places: dict[Buffer, str] = (
        {buffer: _row("PORT", index) for index, buffer in enumerate(program.inputs + program.outputs)}
        | {buffer: _row("ARENA", offset) for buffer, offset in arena.offsets.items()}
        | {buffer: _row("WEIGHTS", offset) for buffer, offset in constants.offsets.items()}
        | {STATUS_WORD: _row("STATUS_WORD")}
    )
    return [places[buffer] for launch in module.launches for buffer in launch.buffers]


def _launch_rows(launches: Sequence[Launch], kernels: dict[str, int]) -> list[str]:
    rows, first_argument = [], 0
    for launch in launches:
        grid, batches = launch.grid, launch.batches
        rows.append(
            _row(
                *(kernels[launch.symbol], -1 if launch.layer is None else launch.layer),
                *(launch.threads, grid.samples, grid.items, grid.items_per_block, grid.repeats),
                *(batches.start, max(batches.stop - 1, 0), first_argument, len(launch.buffers)),
            )
        )
        first_argument += len(launch.buffers)
    return rows


def _state_bytes(ports: int, kernels: int, launches: int) -> int:
    """Enough for the launcher's `state`, as its source asserts."""
    return 2048 + 8 * (kernels + 33 * ports + KEPT_GRAPHS * (ports + launches))


def write_host(
    folder: Path,
    name: str,
    target: GpuTarget,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    program: Program,
    module: Module,
    images: dict[str, bytes],
    constants: Constants,
    arena: Arena,
) -> list[str]:
    """Leaves `bundle_files(name)` in `folder`, and returns that list. `images` go best first."""
    launches, tensors = module.launches, [*inputs, *outputs]
    kernels = {
        symbol: number for number, symbol in enumerate(dict.fromkeys(each.symbol for each in launches))
    }
    blobs = {image_symbol(name, image): content for image, content in images.items()}
    if constants.block:
        blobs[weights_symbol(name)] = constants.block
    sources = glue.render_sources(
        name,
        target.host,
        inputs,
        outputs,
        {LAUNCHER_FILE: "cuda/launcher.c"},
        gpu=True,
        arena_bytes=_state_bytes(len(tensors), len(kernels), len(launches)),
        blobs=blobs,
        weights=weights_symbol(name),
        constants={
            "INPUT_COUNT": len(inputs),
            "OUTPUT_COUNT": len(outputs),
            "IMAGE_COUNT": len(images),
            "KERNEL_COUNT": len(kernels),
            "LAUNCH_COUNT": len(launches),
            "MOST_ARGUMENTS": max((len(launch.buffers) for launch in launches), default=0),
            "MOST_SAMPLES": module.most_samples,
            "ARENA_BYTES_PER_SAMPLE": arena.size if arena.offsets else 0,
            "WEIGHT_BYTES": len(constants.block),
            "REPORTS_STATUS": int(any(STATUS_WORD in launch.buffers for launch in launches)),
            "POINTER_ALIGNMENT": POINTER_ALIGNMENT,
            "KEPT_GRAPHS": KEPT_GRAPHS,
        },
        tables={
            "port ports": [_row(tensor.bytes_at(1), int(tensor.batched)) for tensor in tensors],
            "image images": [_image_row(name, image) for image in images],
            "char *const kernel_names": list(map(glue.c_string, kernels)),
            "argument arguments": _argument_rows(program, module, constants, arena),
            "launch launches": _launch_rows(launches, kernels),
        },
    )
    for file, text in (sources | {KERNELS_FILE: module.source}).items():
        (folder / file).write_text(text)
    for symbol, content in blobs.items():
        write_blob(folder, symbol, content)
    library, archive, *_ = files = bundle_files(name)
    system = stub_library(folder, target.host.architecture, "libdl.so.2", _SYSTEM_FUNCTIONS)
    link(folder, LAUNCHER_FILE, [], target.host, library, archive, [system])
    return files
