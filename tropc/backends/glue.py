"""Write the C around the kernels: the header, the entry points, the example and its build file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2
import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tropc.backends.calls import Calls
from tropc.backends.targets import Target
from tropc.ir.expression import DTYPES
from tropc.ir.program import LOOP_BITS
from tropc.passes.partition import Sharing
from tropc.passes.plan_memory import ALIGNMENT, Arena
from tropc.passes.sample_blocks import BLOCK_BITS
from tropc.runtime.manifest import Tensor
from tropc.runtime.status import GPU_STATUSES, MESSAGES
from tropc.version import __version__

ENTRY_POINTS = "entry-points.c"
MOST_THREADS = 64
_C_TYPES = {dtype: f"{dtype}_t" for dtype in DTYPES} | {"float32": "float", "bool": "uint8_t"}


def source_files(name: str) -> list[str]:
    return [f"{name}.h", "example.c", "CMakeLists.txt"]


def bundle_files(name: str) -> list[str]:
    """What every bundle holds beside its manifest, the two libraries first."""
    return [f"lib{name}.so", f"lib{name}.a", *source_files(name)]


@cache
def templates_in(folder: str) -> jinja2.Environment:
    """`folder` is one of `tropc.runtime`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tropc.runtime", folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["c_string"] = c_string
    return environment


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
    place: int  # among the inputs and then the outputs
    tensor: Tensor

    @property
    def type(self) -> str:
        return _C_TYPES[self.tensor.dtype]

    @property
    def elements(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def bytes(self) -> int:
        return self.tensor.bytes_at(1)

    @property
    def stride(self) -> int:
        """From one sample to the next."""
        return self.bytes * self.tensor.batched


def _ports(side: str, tensors: Sequence[Tensor], first: int) -> list[_Port]:
    return [_Port(f"{side}{index}", first + index, tensor) for index, tensor in enumerate(tensors)]


def render(
    name: str,
    target: Target,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    templates: dict[str, str],
    **values: object,
) -> dict[str, str]:
    """The text of each file in `templates`, which maps files to their templates."""
    input_ports, output_ports = _ports("input", inputs, 0), _ports("output", outputs, len(inputs))
    environment = templates_in("c")
    context = dict(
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
        messages=MESSAGES,
        dtype_numbers={dtype: np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in _C_TYPES},
        most_threads=MOST_THREADS,
    )
    return {
        file: environment.get_template(f"{each}.jinja").render(context) for file, each in templates.items()
    }


def render_sources(
    name: str,
    target: Target,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    entry_points: dict[str, str],
    **values: object,
) -> dict[str, str]:
    """The files that every bundle has, and those of `entry_points`."""
    templates = {f"{name}.h": "model.h", "example.c": "example.c", "CMakeLists.txt": "CMakeLists.txt"}
    if target.unit.core:
        templates["example.c"] = "cortex-m/example.c"
    return render(name, target, inputs, outputs, templates | entry_points, **values)


def c_sources(
    name: str,
    target: Target,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    calls: Calls,
    arena: Arena,
    sharing: Sharing,
) -> dict[str, str]:
    """The text of each file, by its name."""
    # Samples would race on an output that is not batched, since each of them writes all of it.
    samples_are_apart = any(each.batched for each in inputs) and all(each.batched for each in outputs)
    constants = {
        "SAMPLE_BYTES": arena.size - ALIGNMENT,
        "SCRATCH_BYTES": arena.scratch_bytes,
        "SAMPLES_ARE_APART": samples_are_apart,
        "SAMPLES_PER_THREAD_BITS": sharing.samples_per_thread.bit_length() - 1,
        "SHARES_SAMPLE": bool(calls.shared_calls or calls.slices),
        "SHARES_MOST_OF_SAMPLE": sharing.shares_most_of_sample,
        "LOOP_BITS": LOOP_BITS,
        "BLOCK_BITS": BLOCK_BITS if calls.block else 0,
    }
    return render_sources(
        name,
        target,
        inputs,
        outputs,
        {ENTRY_POINTS: "model.c"},
        gpu=False,
        arena_bytes=arena.size,
        code=calls,
        sharing=constants,
    )
