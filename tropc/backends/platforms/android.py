"""Android: the folders that Gradle and CMake expect, for each ABI, and a Java class with its JNI library.

The files at the top are those of the first ABI, as in a bundle for Linux.
"""

import shutil
from pathlib import Path

from tropc.backends import glue
from tropc.backends import link as elf
from tropc.backends.accessories import POOL_SOURCES
from tropc.backends.platforms.linking import Linking, Slice
from tropc.backends.targets import Target
from tropc.runtime.toolchain import C_SOURCES, compile_c, stub_library, zig

ABIS = {"aarch64": "arm64-v8a", "armv7": "armeabi-v7a", "x86_64": "x86_64"}
# All that the binding and the pool may call. Bionic has had each since Android 5.
_BIONIC_FUNCTIONS = (
    *("calloc", "free", "clock_gettime", "getpid", "sched_yield", "sigdelset", "sigfillset"),
    *("pthread_create", "pthread_join", "pthread_sigmask", "sem_destroy", "sem_init", "sem_post", "sem_wait"),
)


def java_class(name: str) -> str:
    """Without underscores, which JNI would escape. The suffix keeps it from hiding a class of Java's own."""
    return "".join(word[:1].upper() + word[1:] for word in name.split("_")) + "Model"


def _packaged(library: str, target: Target) -> str:
    return f"jniLibs/{ABIS[target.architecture]}/lib{library}.so"


def _archives(name: str, target: Target) -> dict[str, str]:
    """By ABI."""
    first, *others = (ABIS[each.architecture] for each in target.slices)
    return {first: f"lib{name}.a"} | {abi: f"{abi}/lib{name}.a" for abi in others}


def _sources(name: str) -> dict[str, str]:
    return {
        f"{name}_jni.c": "android/binding.c",
        f"java/ai/tropc/{java_class(name)}.java": "android/Model.java",
    }


def libraries(name: str, target: Target) -> list[str]:
    return [f"lib{name}.so", *(_packaged(name, each) for each in target.slices)]


def files(name: str, target: Target) -> list[str]:
    bindings = (_packaged(f"{name}_jni", each) for each in target.slices)
    own = [*libraries(name, target), *_archives(name, target).values(), *bindings, *_sources(name)]
    return list(dict.fromkeys([*glue.bundle_files(name), *own]))


def _link_binding(job: Linking, code: Slice, library: str) -> Path:
    architecture, binding = code.target.architecture, f"lib{job.name}_jni.so"
    flags = ["-I", str(C_SOURCES / "android")]
    for source, output in (
        (job.folder / f"{job.name}_jni.c", "jni.o"),
        (C_SOURCES / POOL_SOURCES[0], "pool.o"),
    ):
        compile_c(code.folder, str(source), output, code.target.triple, freestanding=False, options=flags)
    libc = stub_library(code.folder, architecture, "libc.so", _BIONIC_FUNCTIONS)
    (code.folder / "jni.map").write_text("{ global: Java_*; local: *; };")
    zig(
        *("ld.lld", *elf.shared_options(binding, code.target), "--version-script=jni.map", "-z", "now"),
        *("jni.o", "pool.o", library, libc),
        folder=code.folder,
    )
    return code.folder / binding


def _place(file: Path, destination: Path) -> None:
    if file != destination:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, destination)


def link(job: Linking) -> None:
    name, archives = job.name, _archives(job.name, job.target)
    values = {"java_class": java_class(name), "archives": archives, "gpu": False}
    templates = _sources(name) | {"CMakeLists.txt": "CMakeLists.txt"}
    for file, text in glue.render(name, job.target, job.inputs, job.outputs, templates, **values).items():
        (job.folder / file).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / file).write_text(text)
    library, archive, *_ = glue.bundle_files(name)
    for code, kept_archive in zip(job.slices, archives.values(), strict=True):
        elf.link(code.folder, code.source, code.objects, code.target, library, archive)
        _place(code.folder / archive, job.folder / kept_archive)
        _place(code.folder / library, job.folder / _packaged(name, code.target))
        _place(_link_binding(job, code, library), job.folder / _packaged(f"{name}_jni", code.target))
