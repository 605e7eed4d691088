"""`tropc.export`: a PyTorch module to one self-contained ONNX file."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tropc.errors import TropcError
from tropc.files import replacing
from tropc.frontend.operators import attach_functions
from tropc.version import __version__

if TYPE_CHECKING:
    from torch import Tensor, nn


def export(
    model: nn.Module,
    args: Tensor | Sequence[Tensor],
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_batch: bool = False,
) -> None:
    """Write `model`, as it behaves in eval mode on inputs shaped like `args`, to the ONNX file `path`.

    Inputs are named after `forward`'s arguments, and outputs `output` or `output_0`, `output_1`, ...
    With `dynamic_batch`, axis 0 of every input is the symbol `batch`. A failure raises `TropcError`
    and leaves any file at `path` as it was.
    """
    try:
        import torch

        from tropc.nn.tracing import trace
    except ImportError as error:
        raise TropcError(
            f"tropc.export needs the `torch` extra ({error}); in tropc's checkout, pip install '.[torch]'"
        ) from error

    if not isinstance(model, torch.nn.Module):
        raise TropcError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    examples = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not examples or not all(isinstance(example, torch.Tensor) for example in examples):
        raise TropcError("args must be one or more tensors; fix any other argument in a wrapping module")
    if dynamic_batch:
        _check_batches(examples)
    for option, names in (("input_names", input_names), ("output_names", output_names)):
        if isinstance(names, str):
            raise TropcError(f"{option} must be a list of names, such as [{names!r}]")
    if input_names is None:
        input_names = _argument_names(model, examples)
    if len(input_names) != len(examples):
        raise TropcError(f"input_names has {len(input_names)} names, but args has {len(examples)} tensors")

    try:
        with _evaluating(model), _silence():
            proto = attach_functions(trace(model, examples, input_names, output_names, dynamic_batch))
        proto.producer_name, proto.producer_version = "tropc", __version__
        content = proto.SerializeToString()
    except TropcError:
        raise
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        raise TropcError(f"cannot export {type(model).__name__}: {_root_cause(error)}") from error
    _replace_file(Path(path), content)


def _check_batches(examples: Sequence[Tensor]) -> None:
    batches = {example.shape[:1] for example in examples}
    if len(batches) > 1 or batches & {(), (0,)}:
        shapes = ", ".join(str(list(example.shape)) for example in examples)
        raise TropcError(f"dynamic_batch needs one batch size, not 0, on axis 0 of every input; got {shapes}")


def _argument_names(model: nn.Module, examples: Sequence[Tensor]) -> list[str]:
    try:
        bound = inspect.signature(model.forward).bind(*examples)
    except TypeError as error:
        raise TropcError(f"args does not fit {type(model).__name__}.forward: {error}") from error
    names = []
    for name, value in bound.arguments.items():
        names += [f"{name}_{index}" for index in range(len(value))] if isinstance(value, tuple) else [name]
    return names


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter warns about its own internals, logs, and prints partial graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _root_cause(error: BaseException) -> str:
    """The first paragraph of the innermost error; the outer ones only say which stage failed."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n\n")[0] or type(error).__name__


def _replace_file(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as staged:
            staged.write_bytes(content)
    except OSError as error:
        raise TropcError(f"cannot write {path}: {error.strerror}") from error
