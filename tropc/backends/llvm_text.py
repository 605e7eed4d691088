"""Make an object from TVM's optimised LLVM module, for formats whose linkers cannot tidy one afterwards.

TVM exports every kernel, and adds two half-float helpers, which in Mach-O and COFF clash between objects.
"""

import re
from pathlib import Path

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


def needs_tidying(triple: str) -> bool:
    return any(system in triple for system in _ABI_ATTRIBUTES)


def tidied(module: str, visibility: str, attributes: str) -> str:
    text = _KERNEL_HEAD.sub(rf"define {visibility} \1 {attributes}", _HALF_HELPERS.sub("", module))
    return text.replace(_DEBUG_VERSION, '"unused"')


def write_tidy_object(module: str, triple: str, path: Path) -> None:
    attributes = next(words for system, words in _ABI_ATTRIBUTES.items() if system in triple)
    # In COFF, "hidden" becomes a directive that Microsoft's linker does not know.
    visibility = "dso_local" if "windows" in triple else "hidden"
    source = path.with_suffix(".ll")
    source.write_text(tidied(module, visibility, attributes))
    zig(
        *(
            "clang",
            f"--target={triple}",
            "-O2",
            "-ffp-contract=fast",
            "-w",
            "-Xclang",
            "-disable-llvm-passes",
        ),
        *["-march=x86-64"]
        * triple.startswith("x86_64"),  # or a Mac's default features join each kernel's own
        *("-c", source.name, "-o", path.name),
        folder=path.parent,
    )
