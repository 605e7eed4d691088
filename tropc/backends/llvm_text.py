"""Make an object from the text of TVM's optimised LLVM module, where TVM's own object will not do.

TVM exports every kernel, and adds two half-float helpers, which in Mach-O and COFF clash between objects. Nor
can it tune for a core without using all that core's instructions, or leave instructions in a given order.
"""

import re
from pathlib import Path

from tropc.backends import in_order
from tropc.backends.targets import InstructionSet
from tropc.runtime.toolchain import zig

_HALF_HELPERS = re.compile(
    r"^define weak [^\n]*@__(truncsfhf2|extendhfsf2)\(.*?^}$", re.MULTILINE | re.DOTALL
)
_KERNEL_HEAD = re.compile(r"^define dllexport (.*#\d+)", re.MULTILINE)
# LLVM drops the debug information of a module that does not state its version.
_DEBUG_VERSION = '"Debug Info Version"'
_ABI_ATTRIBUTES = {
    "apple": 'uwtable "frame-pointer"="non-leaf"',
    "windows": "uwtable",
    "wasm32": "",
}
_FLAGS = ("-O2", "-ffp-contract=fast", "-w", "-Xclang", "-disable-llvm-passes")
# The triple's default features join each kernel's own, and a Mac's are more than every x86 has.
_BASELINES = {"x86_64": ("-march=x86-64",), "arm": ("-march=armv7-a", "-mfpu=neon")}


def _is_ordered(instruction_set: InstructionSet) -> bool:
    return bool(instruction_set.unit.in_order_latency) and not instruction_set.unit.compact


def needs_tidying(triple: str, instruction_set: InstructionSet) -> bool:
    is_tuned = _is_ordered(instruction_set) or instruction_set.tuned_for is not None
    return is_tuned or any(system in triple for system in _ABI_ATTRIBUTES)


def tidied(module: str, visibility: str, attributes: str) -> str:
    text = _KERNEL_HEAD.sub(rf"define {visibility} \1 {attributes}", _HALF_HELPERS.sub("", module))
    return text.replace(_DEBUG_VERSION, '"unused"')


def write_tidy_object(module: str, triple: str, instruction_set: InstructionSet, path: Path) -> None:
    attributes = next((words for system, words in _ABI_ATTRIBUTES.items() if system in triple), "")
    if instruction_set.tuned_for:
        attributes += f' "tune-cpu"="{instruction_set.tuned_for}"'
    # In COFF, "hidden" becomes a directive that Microsoft's linker does not know.
    visibility = "dso_local" if "windows" in triple else "hidden"
    text = tidied(module, visibility, attributes)
    flags = [*_FLAGS, *_BASELINES.get(triple.partition("-")[0], ())]
    if _is_ordered(instruction_set):
        text = in_order.ordered(text, instruction_set.unit)
        flags += (word for option in in_order.LLVM_OPTIONS for word in ("-mllvm", option))
    source = path.with_suffix(".ll")
    source.write_text(text)
    zig("clang", f"--target={triple}", *flags, "-c", source.name, "-o", path.name, folder=path.parent)
