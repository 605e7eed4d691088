"""The web: a WebAssembly module with a JavaScript loader, and a static library for C programs."""

import json
from dataclasses import asdict

import numpy as np

from tropc.backends import glue
from tropc.backends.platforms.linking import Linking
from tropc.backends.targets import SIMD128_SPLIT, Target
from tropc.backends.wasm_module import custom_section
from tropc.errors import TropcError
from tropc.ir.expression import DTYPES
from tropc.passes.plan_memory import ALIGNMENT
from tropc.runtime.toolchain import compile_c, zig
from tropc.version import __version__

# The custom section in which a module describes itself to the loader.
_SECTION, _SECTION_VERSION = "tropc", 1
_STACK_BYTES = 1 << 16
_MOST_TENSORS = 998  # engines take 1,000 parameters, and the arena and the batch are two
_ARRAY_TYPES = {
    dtype: f"{'Big' * (np.dtype(dtype).itemsize == 8)}{dtype.capitalize()}Array" for dtype in DTYPES
} | {"bool": "Uint8Array"}


def libraries(name: str, target: Target) -> list[str]:
    return [f"{name}.wasm"]


def _scripts(name: str) -> dict[str, str]:
    return {f"{name}{suffix}": f"model{suffix}.jinja" for suffix in (".mjs", ".d.mts")}


def files(name: str, target: Target) -> list[str]:
    return [*libraries(name, target), *_scripts(name), f"lib{name}.a", *glue.source_files(name)]


def _require_few_tensors(job: Linking) -> None:
    tensors = [*job.inputs, *job.outputs]
    if len(tensors) > _MOST_TENSORS:
        raise TropcError(
            f"--target wasm: the model has {len(tensors)} inputs and outputs, and WebAssembly passes at most "
            f"{_MOST_TENSORS}. Join some of them."
        )


def _description(job: Linking) -> bytes:
    fields = {
        "format_version": _SECTION_VERSION,
        "name": job.name,
        "arena_bytes": job.arena_bytes,
        "block": job.block,
        "inputs": list(map(asdict, job.inputs)),
        "outputs": list(map(asdict, job.outputs)),
    }
    return custom_section(_SECTION, json.dumps(fields).encode())


def _write_scripts(job: Linking) -> None:
    environment = glue.templates_in("js")
    for file, template in _scripts(job.name).items():
        text = environment.get_template(template).render(
            name=job.name,
            version=__version__,
            inputs=job.inputs,
            outputs=job.outputs,
            array_types=_ARRAY_TYPES,
            # A canvas holds its pixels in a clamped array.
            accepted_types=_ARRAY_TYPES | dict.fromkeys(("uint8", "bool"), "Uint8Array | Uint8ClampedArray"),
            alignment=ALIGNMENT,
            split_set=job.target.instruction_sets.index(SIMD128_SPLIT),
            section=_SECTION,
            format_version=_SECTION_VERSION,
        )
        (job.folder / file).write_text(text)


def link(job: Linking) -> None:
    _require_few_tensors(job)
    (code,), (module,) = job.slices, libraries(job.name, job.target)
    objects = [f"{job.name}-entry.o", *code.objects]
    compile_c(job.folder, code.source, objects[0], "wasm32-freestanding", options=["-mcpu=mvp"])
    zig("ar", "rcsD", f"lib{job.name}.a", *objects, folder=job.folder)
    zig(
        *(
            "wasm-ld",
            "--no-entry",
            "--export-dynamic",
            "--export=__heap_base",
            f"--export={job.name}_force_set",
        ),
        *("--strip-debug", "--keep-section=name", "--compress-relocations"),
        # With the stack at the bottom, an overflow traps and does not reach the weights.
        *("--stack-first", "-z", f"stack-size={_STACK_BYTES}", *objects, "-o", module),
        folder=job.folder,
    )
    with (job.folder / module).open("ab") as file:
        file.write(_description(job))
    _write_scripts(job)
