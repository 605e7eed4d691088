"""Comparisons, choices and changes of type."""

import math
from functools import reduce

from tropc.frontend.node import FLOATS, Attribute, Node, UnsupportedError, operator
from tropc.frontend.translate.formulas import X, Y, Z, both, convert, either, equal, is_nan, less, not_, where
from tropc.frontend.translate.validation import type_name
from tropc.ir.expression import DTYPES, call
from tropc.ir.operations import Value

_FORMULAS = {
    "Equal": equal(X, Y),
    "Less": less(X, Y),
    "Greater": less(Y, X),
    "LessOrEqual": call("less_equal", X, Y),
    "GreaterOrEqual": call("less_equal", Y, X),
    "And": both(X, Y),
    "Or": either(X, Y),
    "Xor": not_(equal(X, Y)),
    "Not": not_(X),
    "IsNaN": is_nan(X),
    "Where": where(X, Y, Z),
}
# They concern only the 8-bit and 4-bit floats, which are refused.
_NARROW_FLOAT_SETTINGS = {"saturate": Attribute.INT, "round_mode": Attribute.STRING}


@operator(*_FORMULAS)
def formula(node: Node) -> Value:
    return node.elementwise(_FORMULAS[node.kind], *node.tensors())


@operator("IsInf", types=FLOATS, detect_negative=Attribute.INT, detect_positive=Attribute.INT)
def is_infinite(node: Node) -> Value:
    infinities = {"detect_negative": -math.inf, "detect_positive": math.inf}
    tests = [equal(X, infinity) for name, infinity in infinities.items() if node.attribute(name)]
    return node.elementwise(reduce(either, tests) if tests else less(X, X), node.tensor(0))


@operator("Cast", attributes=_NARROW_FLOAT_SETTINGS, to=Attribute.INT)
@operator("CastLike", attributes=_NARROW_FLOAT_SETTINGS)
def cast(node: Node) -> Value:
    x = node.tensor(0)
    dtype = type_name(node.attribute("to")) if node.kind == "Cast" else node.tensor(1).dtype.name
    if dtype not in DTYPES:
        node.refuse(f"it casts to {dtype}; these types compile: {', '.join(DTYPES)}", UnsupportedError)
    return x if x.dtype == dtype else node.elementwise(convert(X, dtype), x)
