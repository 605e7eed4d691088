"""The helper routines that kernels call, from `runtime/c/cortex-m/routines.h`.

Each bundle has its own under its own name. So the audit sees them, and libgcc's stay as they are.
"""

import re

_SHAPES = {
    "UNARY": "fsqrt i2f ui2f f2iz f2uiz clz",
    "BINARY": "fadd fsub fmul fdiv fcmpun fcmpeq fcmplt fcmple fcmpgt fcmpge",
    "LONG_SHIFT": "llsl llsr lasr",
    "LONG_BINARY": "lmul",
}
_MACROS = {routine: macro for macro, routines in _SHAPES.items() for routine in routines.split()}
# By the names that LLVM calls.
_ROUTINES = {f"__aeabi_{each}": each for each in _MACROS} | {"sqrtf": "fsqrt", "__clzsi2": "clz"}
_CALLED = re.compile(rf"(?<=\t)({'|'.join(_ROUTINES)})$", re.MULTILINE)
# Division and square roots are shifts and subtractions here, but the audit counts them as it does elsewhere.
MULTIPLYING = re.compile(r"\w+_soft_(fmul|lmul|fdiv|fsqrt)")


def with_own_routines(listing: str, bundle_name: str) -> tuple[str, str | None]:
    """The listing that calls them, and the C of those that it calls, if any."""
    symbols = {_ROUTINES[name]: f"{bundle_name}_soft_{_ROUTINES[name]}" for name in _CALLED.findall(listing)}
    definitions = "".join(f"{_MACROS[each]}({symbol}, {each})\n" for each, symbol in sorted(symbols.items()))
    renamed = _CALLED.sub(lambda call: symbols[_ROUTINES[call[0]]], listing)
    return renamed, f'#include "cortex-m/routines.h"\n{definitions}' if symbols else None
