"""The flash, RAM and stack that a bundle takes in firmware."""

from functools import cache

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tropc.backends.audit import Audit
from tropc.backends.platforms.linking import Linking
from tropc.errors import CheckFailedError

# From so many bytes of arguments on, Thumb-1 makes room for them at the call, and not in the caller's frame.
_UNRESERVED_ARGUMENTS = 500


def _frames(job: Linking) -> dict[str, int]:
    """LLVM's own account of each function, in lines of `place:name`, bytes, and `static` if that is all."""
    rows = (line.split("\t") for file in job.folder.glob("*.su") for line in file.read_text().splitlines())
    return {place.rpartition(":")[2]: int(size) for place, size, kind in rows if kind == "static"}


def stack_bound(frames: dict[str, int], audit: Audit) -> int:
    """The deepest chain of the calls that the machine code holds. The audit allows no indirect one."""

    @cache
    def depth(function: str) -> int:
        if function not in frames:
            raise CheckFailedError(f"the stack that {function} needs is not known. This is a fault in tropc.")
        return frames[function] + max(map(depth, audit.functions[function].callees - {function}), default=0)

    return max(depth(function) for function in audit.functions if function in frames)


def footprint(job: Linking, image: str, audit: Audit) -> dict[str, int]:
    """For one sample, with every entry point linked."""
    with (job.folder / image).open("rb") as file:
        stored = [each for each in ELFFile(file).iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    starts, ends = zip(
        *((each["sh_addr"], each["sh_addr"] + each["sh_size"]) for each in stored), strict=True
    )
    tensors = sum(tensor.bytes_at(1) for tensor in (*job.inputs, *job.outputs))
    frames, passed = _frames(job), 4 * (len(job.inputs) + len(job.outputs) + 2)
    if passed >= _UNRESERVED_ARGUMENTS:
        frames[f"{job.name}_run"] += passed
    stack = stack_bound(frames, audit)
    return {
        "flash_bytes": max(ends) - min(starts),
        "code_bytes": sum(each["sh_size"] for each in stored if each["sh_flags"] & SH_FLAGS.SHF_EXECINSTR),
        "ram_bytes": job.arena_bytes + tensors + stack,
        "tensor_bytes": tensors,
        "stack_bytes": stack,
    }
