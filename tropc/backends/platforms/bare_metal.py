"""Cortex-M with no operating system: a static library, and its code linked for the audit and emulator."""

from tropc.backends import glue
from tropc.backends.binaries import LISTING_SECTION
from tropc.backends.cortex_m.listing import assemble, stack_report
from tropc.backends.cortex_m.routines import with_own_routines
from tropc.backends.platforms.linking import Linking
from tropc.backends.targets import Target
from tropc.runtime.toolchain import compile_c, zig

_C_TRIPLE = "thumb-freestanding-eabi"
_C_OPTIONS = ("-fno-PIC", "-fomit-frame-pointer")
# Unwinding tables would pull in libgcc's unwinder. GNU ld warns if only some objects have the stack note.
_MERGE_SCRIPT = "SECTIONS { /DISCARD/ : { *(.ARM.exidx*) *(.comment) *(.llvm_addrsig) *(.note.GNU-stack) } }"
# At the emulator's address for libraries. Discarding variables makes any use of one fail the link.
_IMAGE_SCRIPT = """SECTIONS {
  .text 0x1000000 : { *(.text*) }
  .rodata : { *(.rodata*) }
  /DISCARD/ : { *(.data*) *(.bss*) *(.ARM.exidx*) }
}"""


def libraries(name: str, target: Target) -> list[str]:
    return [f"{name}.elf"]


def files(name: str, target: Target) -> list[str]:
    return [*libraries(name, target), f"lib{name}.a", *glue.source_files(name)]


def link(job: Linking) -> None:
    (code,), folder, core = job.slices, job.folder, job.target.unit.core
    assert core
    image, archive, *_ = files(job.name, job.target)

    def compiled(source: str, cpu: str, *options: str) -> str:
        flags = (f"-mcpu={cpu}", *_C_OPTIONS, *options, *stack_report(source))
        compile_c(folder, source, f"{source}.o", _C_TRIPLE, options=flags)
        return f"{source}.o"

    listing, routines = with_own_routines((folder / code.objects[0]).with_suffix(".s").read_text(), job.name)
    (folder / "kernels.s").write_text(listing)
    assemble(folder, "kernels.s", "kernels.o")
    # The first object's build attributes stand for them all.
    objects = ["kernels.o", compiled(code.source, "cortex_m0", "-Os")]
    if routines:
        (folder / "routines.c").write_text(routines)
        objects.append(compiled("routines.c", "cortex_m3" if core.thumb2 else "cortex_m0"))
    (folder / "merge.ld").write_text(_MERGE_SCRIPT)
    zig("ld.lld", "-r", "--strip-debug", "-T", "merge.ld", *objects, "-o", "model.o", folder=folder)
    zig("ar", "rcsD", archive, "model.o", folder=folder)

    linked = ["model.o"]
    if core.helium:
        (folder / "listing.s").write_text(f'.section {LISTING_SECTION}, ""\n.incbin "kernels.s"\n')
        assemble(folder, "listing.s", "listing.o")
        linked.append("listing.o")
    (folder / "image.ld").write_text(_IMAGE_SCRIPT)
    zig("ld.lld", "-n", "-T", "image.ld", "-e", f"{job.name}_run", *linked, "-o", image, folder=folder)
