"""Read an ONNX file, or say why it cannot be read."""

from os import PathLike
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from tropc.errors import TropcError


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


def read_model(path: str | PathLike[str]) -> onnx.ModelProto:
    path = Path(path)
    not_onnx = f"{path} is not an ONNX model, or is truncated or damaged. Export or copy it again."
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise TropcError(f"cannot read {path}: {error.strerror}. Give the path of an ONNX file.") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise TropcError(not_onnx) from error
    if not model.graph.output or not model.opset_import or not _text_is_valid(model):
        raise TropcError(not_onnx)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise TropcError(
            f"{path}: cannot read its weights. Keep their file beside the model. {error}"
        ) from error
    return model
