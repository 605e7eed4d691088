"""Before:  a split graph, on floats or after `fixed_point`
After:   no operation multiplies, or else the compile is refused

Only the weights of ordinary float layers are rounded here. Those of integer layers were rounded with their
scales, so that the error bound covers them.
"""

from dataclasses import replace

import numpy as np

from tropc.errors import TropcError
from tropc.ir.builder import Builder
from tropc.ir.counts import multiplies
from tropc.ir.expression import Call, Literal, Operand
from tropc.ir.graph import Graph
from tropc.ir.operations import FLOAT32, INT32, Contraction, Elementwise, Operation, Value
from tropc.ir.powers import FINE, FORMS, exact_form, unit_exponents
from tropc.passes.mul_free import floats
from tropc.passes.mul_free.integers import integer_product
from tropc.passes.mul_free.means import recentred
from tropc.passes.split import arguments_of, is_curve


def _float_layer(builder: Builder, op: Contraction, weights: np.ndarray) -> Value:
    exact = exact_form(weights, op.reduced_axes) or FINE
    # A float takes its sign for free.
    form = next(form for form in FORMS if form.terms == exact.terms and not form.alternating)
    units = unit_exponents(weights, op.reduced_axes)
    rounded = np.ldexp(form.nearest(np.ldexp(weights.astype(float), units + form.reach)), -form.reach)
    total = builder.like(
        op, FLOAT32, arithmetic=replace(op.arithmetic, powers=form), w=builder.array(rounded)
    )
    return floats.times_power_of_two(builder, total, builder.array(op.per_output(-units), INT32))


def _replacement(builder: Builder, op: Operation) -> Value:
    reason = "it multiplies or divides values that are only known at run time"
    match op:
        case Contraction(w=Value(data=np.ndarray() as weights)):
            if np.isfinite(weights).all():
                return _float_layer(builder, op, weights)
            reason = "its weights are not all finite"
        case Elementwise(expression=Call("exp", (Operand(),))):
            return floats.exponential(builder, op.operands[0])
        case Elementwise(expression=Call("power", (Literal(base), Operand()))) if (
            0 < base < np.inf and base != 1
        ):
            return floats.exponential(
                builder, floats.product(builder, op.operands[0], builder.array(np.log(base)))
            )
        case Elementwise() if is_curve(op):
            return floats.curve(builder, op.expression, op.operands[0])
        case Elementwise(expression=Call("divide")):
            reason = "it divides integers"
        case Elementwise(expression=Call("multiply") as product):
            if op.output.dtype == FLOAT32:
                return floats.product(builder, *arguments_of(op))
            types = [value.dtype for value in op.operands]
            return builder.elementwise(integer_product(product, types), *op.operands)
    raise TropcError(
        f"--mul-free: node {op.name!r} ({op.kind}) prevents it, because {reason}. "
        "Change the model, or leave --mul-free out."
    )


def without_multiplies(graph: Graph) -> Graph:
    operations: list[Operation] = []
    for op in recentred(graph).operations:
        if multiplies(op):
            builder = Builder.for_layer_of(op, operations)
            builder.define(op.output, _replacement(builder, op))
        else:
            operations.append(op)
    return replace(graph, operations=tuple(operations))
