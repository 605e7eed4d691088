"""Linux: a shared library and a static one, which need no other library."""

from tropc.backends import glue
from tropc.backends import link as elf
from tropc.backends.platforms.linking import Linking
from tropc.backends.targets import Target


def libraries(name: str, target: Target) -> list[str]:
    return [f"lib{name}.so"]


def files(name: str, target: Target) -> list[str]:
    return glue.bundle_files(name)


def link(job: Linking) -> None:
    (code,) = job.slices
    library, archive, *_ = files(job.name, job.target)
    elf.link(code.folder, code.source, code.objects, code.target, library, archive)
