"""Write a program's steps as C statements, for `runtime/c/model.c.jinja` to put in its functions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tropc.backends.denormals import may_flush, scalar_builds
from tropc.backends.symbols import Symbols
from tropc.backends.targets import Target
from tropc.ir.program import Guard, Kernel, Layer, Program, Step, kernels_of
from tropc.passes.pack_constants import Constants
from tropc.passes.plan_memory import Arena


@dataclass(frozen=True)
class Function:
    """Calls one of `symbols`, which are the builds of a kernel for each instruction set.

    `scalar` is the build that repeats the work if that one has flushed a denormal.
    """

    name: str
    symbols: list[str]
    parameters: list[str]
    arguments: list[str]
    scalar: str | None


class Calls:
    """`layers` has the statements of each layer that has any. They refer to the task tables, `slices` and
    `shared_calls`, by position. The last of `layer_numbers` is that of the closing copies.
    `block` has all the statements for a block of samples, if the program has any.
    """

    def __init__(
        self,
        target: Target,
        program: Program,
        layer_numbers: Sequence[int],
        symbols: Symbols,
        constants: Constants,
        arena: Arena,
    ) -> None:
        self._symbols, self._arena = symbols, arena
        self._addresses = (
            {
                buffer: (f"call->tensors[{n}]", 0)
                for each in filter(None, (program, program.block))
                for n, buffer in enumerate(each.inputs + each.outputs)
            }
            | {buffer: ("call->arena", offset) for buffer, offset in arena.offsets.items()}
            | {buffer: ("call->scratch", offset) for buffer, offset in arena.scratch_offsets.items()}
            | {buffer: ("weights", offset) for buffer, offset in constants.offsets.items()}
        )
        self.has_weights, self.layer_count = bool(constants.block), layer_numbers[-1]
        self.copies = [arena.copies.get(buffer) for buffer in program.inputs + program.outputs]
        one_of_each = {symbols.number(kernel): kernel for kernel in kernels_of(program.steps)}
        self.functions = [self._function(kernel, target) for kernel in one_of_each.values()]
        self.shared_calls: list[str] = []
        self.slices: list[list[str]] = []
        self.layers: dict[int, list[str]] = {}
        # Should two layers' operations interleave, the later layer takes them, which keeps their order.
        numbers = list(accumulate(layer_numbers, max))
        self.block: list[str] = []
        for place, layer in enumerate(program.all_layers):
            if layer.steps:
                statements = (
                    self.layers.setdefault(numbers[place], []) if place < len(numbers) else self.block
                )
                statements.extend(self._layer(layer, place))

    def _name(self, kernel: Kernel) -> str:
        return f"kernel{self._symbols.number(kernel)}"

    def _function(self, kernel: Kernel, target: Target) -> Function:
        types = {f"buffer{n}": "const void *" for n in range(len(kernel.buffers))}
        types |= {"found": "int *"} if kernel.reports_to else {}
        types |= {"first": "int ", "stop": "int "} if kernel.tasks > 1 else {}
        symbols = [self._symbols.of(kernel, each) for each in target.instruction_sets]
        scalars = (self._symbols.of(kernel, each) for each in scalar_builds(target) if may_flush(kernel))
        parameters = [kind + name for name, kind in types.items()]
        return Function(self._name(kernel), symbols, parameters, list(types), next(scalars, None))

    def _pointers(self, kernel: Kernel) -> Iterator[str]:
        for buffer, origin in kernel.buffers.items():
            base, offset = self._addresses[buffer]
            yield f"{base} + {offset + origin * buffer.dtype.itemsize}"

    def _call(self, kernel: Kernel) -> str:
        arguments, flags = ["call->set", *self._pointers(kernel)], kernel.reports_to
        if kernel.tasks == 1:
            return f"{self._name(kernel)}({', '.join(arguments + [f'&{flags}'] * bool(flags))});"
        arguments += ["&found"] * bool(flags) + ["first", "stop"]
        self.shared_calls.append(f"{self._name(kernel)}({', '.join(arguments)});")
        shared = f"share_loops(call, {len(self.shared_calls) - 1}, {kernel.tasks.bit_length() - 1});"
        return f"{flags} = {shared}" if flags else shared

    def _steps(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Guard):
                flags = f"x | {int(step.x)}, w | {int(step.w)}"
                test, fast = (
                    f"if (tropc_sum_may_be_nan({flags})) {self._call(step.careful)}",
                    self._call(step.fast),
                )
                yield from (fast, test) if step.fast.reports_to else (test, f"else {fast}")
                continue
            yield self._call(step)
            if step.refuses_nan:
                yield f"if ({step.reports_to} & TROPC_NAN) return TROPC_NAN_INPUT;"
            if step.reports_status:
                status = f"*(int32_t *)({next(self._pointers(step))})"
                yield f"if ({status}) return (tropc_status){status};"

    def _layer(self, layer: Layer, place: int) -> Iterator[str]:
        yield "x = w = 0;"
        if not layer.side_by_side:
            yield from self._steps(layer.steps)
            return
        yield from self._steps(layer.before_slices)
        first, slices = len(self.slices), layer.slices
        self.slices += [list(self._steps(steps)) for steps in slices]
        can_share_within = any(kernel.tasks > 1 for kernel in kernels_of(slices[-1]))
        yield f"call->scratch = call->arena + {self._arena.scratch_places[place]};"
        yield f"share_slices(call, {first}, {len(slices)}, {int(can_share_within)});"
