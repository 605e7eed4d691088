"""Windows: a DLL with its import library, and a static library, for Microsoft's tools and MinGW alike."""

import shutil
from pathlib import Path

from tropc.backends import glue
from tropc.backends.platforms.linking import Linking
from tropc.backends.targets import Target
from tropc.runtime.toolchain import C_SOURCES, compile_c, zig

_ZIG_TRIPLE = "x86_64-windows-gnu"
_STACK_PROBE = "stack-probe.c"


def libraries(name: str, target: Target) -> list[str]:
    return [f"{name}.dll"]


def files(name: str, target: Target) -> list[str]:
    return [*libraries(name, target), f"{name}.lib", f"lib{name}.a", *glue.source_files(name)]


def _defined_functions(entry_points: Path) -> list[str]:
    import lief

    parsed = lief.COFF.parse(entry_points)  # LIEF's iterators do not keep it alive
    assert parsed, "zig has just written it"
    return [str(s.name) for s in parsed.symbols if s.is_function and s.is_external]


def link(job: Linking) -> None:
    (code,) = job.slices
    library, import_library, archive, *_ = files(job.name, job.target)
    objects = [f"{job.name}-entry.o", *code.objects, "stack-probe.o"]
    compile_c(job.folder, code.source, objects[0], _ZIG_TRIPLE)
    shutil.copy(C_SOURCES / _STACK_PROBE, job.folder)
    compile_c(job.folder, _STACK_PROBE, objects[-1], _ZIG_TRIPLE)
    zig("ar", "rcsD", archive, *objects, folder=job.folder)
    zig(
        *("lld-link", "-dll", "-noentry", "-nodefaultlib", "-debug:symtab", "-brepro"),
        *(f"-export:{function}" for function in _defined_functions(job.folder / objects[0])),
        *(f"-out:{library}", f"-implib:{import_library}", *objects),
        folder=job.folder,
    )
