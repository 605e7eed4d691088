"""Read an ONNX file, or say why it cannot be read."""

from collections.abc import Iterable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from os import PathLike
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from tropc.errors import TropcError
from tropc.frontend.limits import MAX_FILE_BYTES, MAX_NODES, check_count
from tropc.frontend.operators import DOMAIN, SIGNATURES, walk


def _text_is_valid(message: Message) -> bool:
    """Protobuf hands back bytes for a string that is not UTF-8."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        return isinstance(message.name, str)
    for field, value in message.ListFields():
        values = value if field.is_repeated else [value]
        if field.type == field.TYPE_STRING and field.name != "doc_string" and bytes in map(type, values):
            return False
        if field.type == field.TYPE_MESSAGE and not all(map(_text_is_valid, values)):
            return False
    return True


def stored_bytes(model: onnx.ModelProto) -> int:
    """Tensor by tensor, since protobuf measures a message by copying it."""
    return sum(each.ByteSize() for each in (*model.graph.initializer, *model.graph.node))


def _external_bytes(model: onnx.ModelProto, folder: Path) -> int:
    """What loading would read. Many tensors may name the same bytes."""
    nodes = walk([*model.graph.node, *(node for function in model.functions for node in function.node)])
    in_nodes = (t for node in nodes for a in node.attribute for t in (a.t, *a.tensors, *a.g.initializer))
    total = 0
    for tensor in filter(uses_external_data, chain(model.graph.initializer, in_nodes)):
        fields = {entry.key: entry.value for entry in tensor.external_data}
        with suppress(KeyError, OSError, ValueError):  # loading names the fault
            size = (folder / fields["location"]).stat().st_size
            total += min(size, max(0, int(fields.get("length", size))))
    return total


def _check_bytes(path: Path, count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise TropcError(
            f"{path} holds {count:,} bytes, and the limit is {MAX_FILE_BYTES:,}. Split the model."
        )


def _check_expanded_size(model: onnx.ModelProto) -> None:
    """Forty functions that each call the next twice expand to a trillion nodes."""
    bodies = {
        (f.domain, f.name, f.overload): f.node
        for f in model.functions
        if not (f.domain == DOMAIN and f.name in SIGNATURES)
    }
    sizes: dict[tuple[str, str, str], tuple[int, int]] = {}

    def size_of(nodes: Iterable[onnx.NodeProto]) -> tuple[int, int]:
        each = [sizes.get((n.domain, n.op_type, n.overload)) or (1, n.ByteSize()) for n in walk(nodes)]
        return sum(count for count, _ in each), sum(size for _, size in each)

    calls = {key: {(n.domain, n.op_type, n.overload) for n in walk(body)} for key, body in bodies.items()}
    with suppress(CycleError):  # the inliner names it
        for key in TopologicalSorter(calls).static_order():
            if key in bodies:
                sizes[key] = size_of(bodies[key])
    nodes, size = size_of(model.graph.node)
    check_count(nodes, MAX_NODES, "nodes" + ", with its functions expanded" * bool(bodies))
    check_count(size, MAX_FILE_BYTES, "bytes of nodes, with its functions expanded")


def read_model(path: str | PathLike[str]) -> onnx.ModelProto:
    path = Path(path)
    not_onnx = f"{path} is not an ONNX model, or is truncated or damaged. Export or copy it again."
    try:
        _check_bytes(path, path.stat().st_size)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise TropcError(f"cannot read {path}: {error.strerror}. Give the path of an ONNX file.") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise TropcError(not_onnx) from error
    if not model.graph.output or not model.opset_import or not _text_is_valid(model):
        raise TropcError(not_onnx)
    try:
        _check_expanded_size(model)
    except TropcError as error:
        raise TropcError(f"{path}: {error}") from error
    _check_bytes(path, _external_bytes(model, path.parent))
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise TropcError(
            f"{path}: cannot read its weights. Keep their file beside the model. {error}"
        ) from error
    return model
