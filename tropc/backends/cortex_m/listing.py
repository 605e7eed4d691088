"""Turn TVM's module into assembly that links into any firmware.

LLVM optimises here and not within TVM, where it would unroll each short loop, and fill the flash.
"""

import re
from pathlib import Path

from tropc.backends import llvm_text
from tropc.backends.targets import InstructionSet
from tropc.runtime.toolchain import zig

# Without them, LLVM calls memset, aligns the stack by an amount that its report leaves out, and turns tests
# of a float's bits into comparisons of floats.
_ATTRIBUTES = '"no-builtins" "no-realign-stack" noimplicitfloat'
_OPTIONS = (
    *("-O2", "-fno-unroll-loops", "-fno-vectorize", "-fno-slp-vectorize", "-ffp-contract=fast"),
    *("-fno-pic", "-mfloat-abi=softfp", "-fno-verbose-asm", "-fno-addrsig", "-w"),
)
# The tags for the format of halves, and for the sizes of enums and wchar_t, would only make linkers complain.
_UNWANTED = re.compile(
    r"^\t\.(eabi_attribute\t(18|26|28|38),|fn(start|end)|cantunwind|pad|v?save|setfp).*\n", re.MULTILINE
)
# No float is ever an argument, and Tag_ABI_VFP_args can say so: the object suits both calling conventions.
_EITHER_FLOAT_ABI = "\t.eabi_attribute\t28, 3\n"

# A function of one int32 that returns it. TIR has no inline assembly, so its body is given here.
PIN = "tropc_pin"
_PIN_DECLARATION = re.compile(rf"^declare .*@{PIN}\(.*$", re.MULTILINE)
_PIN_DEFINITION = f"""define internal i32 @{PIN}(i32 %word) alwaysinline {{
  %same = call i32 asm sideeffect "", "=r,0"(i32 %word) nounwind memory(inaccessiblemem: readwrite)
  ret i32 %same
}}"""
_OPERAND = r"%[\w.]+|zeroinitializer|splat \([^)]*\)|<[^>]*>"
_VECTOR_COMPARISON = re.compile(rf"%([\w.]+) = fcmp (\w+) (<(\d+) x float>) ({_OPERAND}), ({_OPERAND})")


def _fenced_comparison(comparison: re.Match[str]) -> str:
    """LLVM 22 turns Helium's `c > x` into `x < c` if c is a repeated scalar, and that holds for NaN.

    A fence hides the scalar. It also keeps `x == x` from becoming two such comparisons with 0.
    """
    result, relation, vector, lanes, left, right = comparison.groups()
    fence = f"call {vector} @llvm.arithmetic.fence.v{lanes}f32({vector}"
    lines = [f"%left.{result} = {fence} {left})", f"%right.{result} = {fence} {right})"]
    second = right if relation in ("oeq", "une") else f"%right.{result}"
    return "\n  ".join([*lines, f"%{result} = fcmp {relation} {vector} %left.{result}, {second}"])


def stack_report(name: str) -> tuple[str, ...]:
    """Options that make clang list each function's frame in a file."""
    return "-Xclang", "-stack-usage-file", "-Xclang", f"{name}.su"


def write_listing(module: str, triple: str, instruction_set: InstructionSet, path: Path) -> None:
    source = path.with_suffix(".ll")
    module = _PIN_DECLARATION.sub(_PIN_DEFINITION, llvm_text.tidied(module, "hidden", _ATTRIBUTES))
    source.write_text(_VECTOR_COMPARISON.sub(_fenced_comparison, module))
    options = [f"--target={triple}", f"-mcpu={instruction_set.llvm_cpu}", *_OPTIONS, *stack_report(path.stem)]
    for feature in instruction_set.llvm_features:
        options += ["-Xclang", "-target-feature", "-Xclang", feature]
    zig("clang", *options, "-S", source.name, "-o", path.name, folder=path.parent)
    path.write_text(_UNWANTED.sub("", path.read_text()) + _EITHER_FLOAT_ABI)


def assemble(folder: Path, source: str, output: str) -> None:
    """A listing names its own core."""
    zig("clang", "--target=thumbv6m-none-eabi", "-c", source, "-o", output, folder=folder)
