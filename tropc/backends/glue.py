"""Write the C around the kernels: the header, the entry points, the example and its build file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jinja2

from tropc.backends.symbols import Symbols
from tropc.backends.targets import InstructionSet, Target
from tropc.ir.expression import DTYPES
from tropc.ir.program import Guard, Kernel, Program
from tropc.ir.view import Buffer
from tropc.passes.pack_constants import Constants
from tropc.passes.plan_memory import ALIGNMENT, Arena
from tropc.runtime.manifest import Tensor
from tropc.runtime.status import GPU_STATUSES
from tropc.version import __version__

ENTRY_POINTS = "entry-points.c"
_C_TYPES = {dtype: f"{dtype}_t" for dtype in DTYPES} | {"float32": "float", "bool": "uint8_t"}


def bundle_files(name: str) -> list[str]:
    """What every bundle holds beside its manifest, the two libraries first."""
    return [f"lib{name}.so", f"lib{name}.a", f"{name}.h", "example.c", "CMakeLists.txt"]


def c_string(text: str) -> str:
    """A literal that holds any text as it is: no quote, comment mark or trigraph survives unescaped."""
    plain = " _.:-"
    escaped = (
        chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in plain) else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(escaped)}"'


@dataclass(frozen=True)
class _Port:
    id: str
    tensor: Tensor

    @property
    def type(self) -> str:
        return _C_TYPES[self.tensor.dtype]

    @property
    def elements(self) -> int:
        return math.prod(self.tensor.shape)


def _ports(side: str, tensors: Sequence[Tensor]) -> list[_Port]:
    return [_Port(f"{side}{index}", tensor) for index, tensor in enumerate(tensors)]


def _prototype(symbol: str, kernel: Kernel) -> str:
    parameters = ["const void *"] * len(kernel.buffers) + ["int *"] * bool(kernel.reports_to)
    return f"void {symbol}({', '.join(parameters)})"


def _statements(
    program: Program, addresses: dict[Buffer, str], symbols: Symbols, instruction_set: InstructionSet
) -> Iterator[str]:
    def call(kernel: Kernel) -> str:
        arguments = [f"{addresses[buffer]} + {origin}" for buffer, origin in kernel.buffers.items()] + [
            f"&{kernel.reports_to}"
        ] * bool(kernel.reports_to)
        return f"{symbols.of(kernel, instruction_set)}({', '.join(arguments)});"

    for layer in program.all_layers:
        yield "x = w = 0;"
        for step in layer.steps:
            if isinstance(step, Guard):
                yield f"if (tropc_sum_may_be_nan(x | {int(step.x)}, w | {int(step.w)})) {call(step.careful)}"
                yield f"else {call(step.fast)}"
            else:
                yield call(step)
                if step.refuses_nan:
                    yield f"if ({step.reports_to} & TROPC_NAN) return TROPC_NAN_INPUT;"
                if step.reports_status:
                    status = f"*{addresses[next(iter(step.buffers))]}"
                    yield f"if ({status}) return (tropc_status){status};"


def render_sources(
    name: str,
    target: Target,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    entry_points: dict[str, str],
    **values: object,
) -> dict[str, str]:
    """The text of the files that every bundle has, and of `entry_points`, which maps files to templates."""
    input_ports, output_ports = _ports("input", inputs), _ports("output", outputs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tropc.runtime", "c"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    environment.globals.update(
        values,
        name=name,
        NAME=name.upper(),
        version=__version__,
        target=target,
        inputs=input_ports,
        outputs=output_ports,
        batched=any(tensor.batched for tensor in inputs),
        parameters=", ".join(
            [*(f"const {p.type} *{p.id}" for p in input_ports), *(f"{p.type} *{p.id}" for p in output_ports)]
        ),
        arguments=", ".join(port.id for port in input_ports + output_ports),
        alignment=ALIGNMENT,
        gpu_statuses=GPU_STATUSES,
    )
    templates = {f"{name}.h": "model.h", "example.c": "example.c", "CMakeLists.txt": "CMakeLists.txt"}
    return {
        file: environment.get_template(f"{template}.jinja").render()
        for file, template in (templates | entry_points).items()
    }


def c_sources(
    name: str,
    target: Target,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    program: Program,
    symbols: Symbols,
    constants: Constants,
    arena: Arena,
) -> dict[str, str]:
    """The text of each file, by its name."""
    ids = [port.id for port in _ports("input", inputs) + _ports("output", outputs)]
    addresses = (
        dict(zip(program.inputs + program.outputs, ids, strict=True))
        | {
            buffer: f"({_C_TYPES[buffer.dtype.name]} *)(arena + {offset})"
            for buffer, offset in arena.offsets.items()
        }
        | {
            buffer: f"(const {_C_TYPES[buffer.dtype.name]} *)(weights + {offset})"
            for buffer, offset in constants.offsets.items()
        }
    )
    builds = [
        {
            "name": instruction_set.name,
            "prototypes": [_prototype(*function) for function in symbols.functions(instruction_set).items()],
            "statements": list(_statements(program, addresses, symbols, instruction_set)),
        }
        for instruction_set in target.instruction_sets
    ]
    return render_sources(
        name,
        target,
        inputs,
        outputs,
        {ENTRY_POINTS: "model.c"},
        gpu=False,
        arena_bytes=arena.size,
        has_weights=bool(constants.block),
        builds=builds,
    )
