"""Read an ONNX file, or say why it cannot be read."""

from collections.abc import Iterable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from tropc.errors import TropcError, naming
from tropc.frontend.limits import MAX_FILE_BYTES, MAX_NODES, MAX_OPERANDS, Allowance, check_count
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
    return sum(each.ByteSize() for each in (*model.graph.initializer, *model.graph.node, *model.functions))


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


class _Size(NamedTuple):
    nodes: int = 0
    operands: int = 0
    bytes: int = 0


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _expanded_size(model: onnx.ModelProto) -> _Size:
    """At most, once functions are inlined. Forty that each call the next twice make a trillion nodes."""
    functions = {
        (f.domain, f.name, f.overload): f
        for f in model.functions
        if not (f.domain == DOMAIN and f.name in SIGNATURES)
    }
    everything = walk(chain(model.graph.node, *(function.node for function in functions.values())))
    calls = [node for node in everything if _callee(node) in functions]
    # Inlining copies a call's names and attributes to every node that uses them.
    arguments = [a for call in calls for a in call.attribute]
    arguments += [a for function in functions.values() for a in function.attribute_proto]
    if graph := next((each for each in arguments if each.HasField("g") or each.graphs), None):
        raise TropcError(f"it passes a graph to a local function, as {graph.name!r}. Inline that function.")
    largest_argument = max((each.ByteSize() for each in arguments), default=0)
    longest_name = max((len(name) for call in calls for name in (*call.input, *call.output)), default=0)
    sizes: dict[tuple[str, str, str], _Size] = {}

    def own_size(node: onnx.NodeProto) -> _Size:
        operands = len(node.input) + len(node.output)
        if not calls:  # then the file's own size is the limit
            return _Size(1, operands)
        references = sum(bool(each.ref_attr_name) for each in node.attribute)
        return _Size(1, operands, node.ByteSize() + operands * longest_name + references * largest_argument)

    def size_of(nodes: Iterable[onnx.NodeProto]) -> _Size:
        each = (sizes.get(_callee(node)) or own_size(node) for node in walk(nodes))
        return _Size(*map(sum, zip(*each, strict=True)))

    callees = {key: set(map(_callee, walk(function.node))) for key, function in functions.items()}
    with suppress(CycleError):  # the inliner names it
        for key in TopologicalSorter(callees).static_order():
            if key in functions and functions[key].node:  # a call to an empty one counts as a node
                sizes[key] = size_of(functions[key].node)
    return size_of(model.graph.node)


def _check_nodes(model: onnx.ModelProto, file_bytes: int) -> None:
    size, expanded = _expanded_size(model), ", with its functions expanded" * bool(model.functions)
    check_count(size.nodes, MAX_NODES, f"nodes{expanded}")
    check_count(size.operands, MAX_OPERANDS, f"inputs and outputs of nodes{expanded}")
    check_count(size.bytes, min(MAX_FILE_BYTES, Allowance(file_bytes).bytes), f"bytes of nodes{expanded}")


def read_model(path: str | PathLike[str]) -> onnx.ModelProto:
    path = Path(path)
    not_onnx = f"{path} is not an ONNX model, or is truncated or damaged. Export or copy it again."
    try:
        _check_bytes(path, file_bytes := path.stat().st_size)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise TropcError(f"cannot read {path}: {error.strerror}. Give the path of an ONNX file.") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise TropcError(not_onnx) from error
    with naming(path):
        check_count(len(model.graph.node), MAX_NODES, "nodes")  # before anything walks them
    if not model.graph.output or not model.opset_import or not _text_is_valid(model):
        raise TropcError(not_onnx)
    with naming(path):
        _check_nodes(model, file_bytes)
    _check_bytes(path, _external_bytes(model, path.parent))
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise TropcError(
            f"{path}: cannot read its weights. Keep their file beside the model. {error}"
        ) from error
    return model
