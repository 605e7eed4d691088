"""Reports on the terminal. Names from a model are always shown as text, never read as markup."""

import json as jsonlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tropc.formatting import format_bytes, format_count, printable

Report = dict[str, Any]
Lines = Iterator[RenderableType]

_SUMMARY_ROWS, _SUMMARY_MISSES = 14, 3
_PIPE_WIDTH = 200
_COUNTED = ("add", "compare", "multiply")
_CUDA_SCOPE = "Address arithmetic and host code may multiply"


def as_text(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def _array_as_json(array: Any) -> Any:
    """JSON has no numbers for NaN and the infinities, so they become strings."""
    import numpy as np

    if np.isfinite(array).all():
        return array.tolist()
    values = array.astype(object)
    for name, where in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
        values[where(array)] = name
    return values.tolist()


def show(report: Report, render: Callable[[Report], Lines], *, json: bool, indent: int | None = 1) -> None:
    """Indenting gives each number a line, and takes Python's slow encoder."""
    if json:
        print(jsonlib.dumps(report, indent=indent, default=_array_as_json))
        return
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for line in render(report):
        console.print(line)


def as_table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(name, overflow="fold") for name in left]
    columns += [Column(name, justify="right", no_wrap=True) for name in right]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0)
    )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else as_text(cell) for cell in row))
    return table


def _layer_row(name: object, op: str, shape: str, layers: Sequence[Report]) -> list[object]:
    counts = [format_count(sum(layer["counts"][kind] for layer in layers)) for kind in _COUNTED]
    free = all(layer["multiplication_free"] for layer in layers)
    weights = format_bytes(sum(layer["weight_bytes"] for layer in layers))
    return [name, op, shape, *counts, weights, as_text("yes", "green") if free else as_text("no", "yellow")]


def _how(layer: Report) -> list[str | None]:
    terms = layer.get("terms")
    return [layer.get("precision"), terms and f"{terms}-term"]


def _layer_table(layers: list[Report], most: int) -> Table:
    """Beyond `most` rows, the lightest layers share one."""
    by_work = sorted(range(len(layers)), key=lambda index: -sum(layers[index]["counts"].values()))
    rows = []
    for layer in (layers[index] for index in sorted(by_work[:most])):
        op = " + ".join(
            [" ".join(filter(None, (layer["op"], layer["reductions"], *_how(layer)))), *layer["fused"]]
        )
        rows.append(_layer_row(layer["name"], op, "x".join(map(str, layer["shape"])), [layer]))
    if rest := [layers[index] for index in by_work[most:]]:
        rows.append(_layer_row(f"{len(rest)} more", "see tropc inspect", "", rest))
    rows.append(_layer_row(as_text("total", "bold"), "", "", layers))
    return as_table(["layer", "op"], ["output", *_COUNTED, "weights", "mul-free"], rows)


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _halves(accuracy: Report, samples: str) -> Lines:
    if overflowing := accuracy["overflowing_layers"]:
        yield as_text(
            f"Kept at fp32, since fp16 could overflow on {samples}: {_some_of(overflowing)}.", "yellow"
        )
    if accuracy["largest_half"] is not None:
        yield as_text(
            f"Values in fp16 reach at most {accuracy['largest_half']:,.5g} on {samples}, and become "
            "infinite beyond 65,504. Sums, and layers that are not tropical, are fp32."
        )
    elif not overflowing:
        yield as_text(
            "fp16 changes nothing here: it applies to tropical layers, and there is none.", "yellow"
        )


def _accuracy(report: Report) -> Lines:
    accuracy = report["accuracy"]
    wider = [layer["name"] for layer in report["layers"] if layer.get("precision") == "int16"]
    if wider and report["precision"] == "int8":
        yield as_text(f"Kept at int16, since int8 would lose too much: {_some_of(wider)}.", "yellow")
    clamped = [
        f"{tensor['name']} from {ends[0]:.5g} to {ends[1]:.5g}"
        for tensor, ends in zip(report["inputs"], accuracy["input_ranges"], strict=True)
        if report["precision"].startswith("int") and tensor["dtype"].endswith(("float32", "int8", "int16"))
    ]
    if clamped:
        yield as_text(f"Scaled for {_some_of(clamped)}. Values beyond that are clamped.")
    samples = (
        f"{accuracy['samples']:,} {'calibration samples' if accuracy['calibrated'] else 'random inputs'}"
    )
    if report["precision"] == "fp16":
        yield from _halves(accuracy, samples)
    for output in accuracy["outputs"]:
        line = f"Error of {output['name']} on {samples}: at most {output['error']:.3g}"
        line += f", RMS {output['rms_error']:.3g}, in values that span {output['span']:.3g}."
        if output["top1_agreement"] is not None:
            line += f" Top-1 agreement {output['top1_agreement']:.2%}."
        if output["error_bound"] is not None:
            line += f" Guaranteed error bound {output['error_bound']:.3g}."
        yield as_text(line)


def _tuning(report: Report) -> Lines:
    tuning = report["tuning"]
    file = f"Tuning file {report.get('tuning_file', tuning['file'])}"
    if tuning["processor"] is None:
        yield as_text(f"{file} has nothing for this target, CPU and precision.", "yellow")
        return
    used = (
        f"its choices for {_some_of(tuning['layers'])}" if tuning["layers"] else "the default for every layer"
    )
    yield as_text(f"{file}, measured on {tuning['processor']}: used {used}. --no-tuning skips it.")
    if tuning["skipped"]:
        names = _some_of(tuning["skipped"])
        yield as_text(f"Skipped choices that no longer apply: {names}. Renew them with --tune.", "yellow")
    if tuning["unmatched"]:
        yield as_text(f"Entries for layers that this model does not have: {tuning['unmatched']}.")


def _overview(report: Report, most_rows: int, most_misses: int) -> Lines:
    from tropc.runtime.manifest import Tensor  # brings NumPy, which `--help` can do without

    inputs, outputs = (
        ", ".join(f"{port['name']} {Tensor(**port).describe_shape()}" for port in report[side])
        for side in ("inputs", "outputs")
    )
    yield as_text(f"{report['name']}: {inputs} -> {outputs}", "bold")
    yield _layer_table(report["layers"], most_rows)
    misses = report["near_misses"]
    for miss in misses[:most_misses]:
        yield as_text(f"Not lifted: {miss['name']}: {miss['reason']}", "yellow")
    if rest := misses[most_misses:]:
        yield as_text(f"Not lifted: {len(rest)} more; see tropc inspect", "yellow")
    if "arena_bytes" in report:
        target = " ".join(filter(None, (report["target"], report["cpu"])))
        yield as_text(
            f"Target {target} ({', '.join(report['instruction_sets'])}), {report['precision']}. "
            f"Packed weights {report['weight_bytes']:,} bytes, arena {report['arena_bytes']:,} bytes."
        )
    if sizes := report.get("footprint"):
        yield as_text(
            f"Flash {sizes['flash_bytes']:,} bytes, of which code {sizes['code_bytes']:,}. "
            f"RAM {sizes['ram_bytes']:,} bytes: the arena, inputs and outputs {sizes['tensor_bytes']:,}, "
            f"stack at most {sizes['stack_bytes']:,}."
        )
    if "accuracy" in report:
        yield from _accuracy(report)
    if "tuning" in report:
        yield from _tuning(report)


def inspected(report: Report) -> Lines:
    from tropc.cli.profile_output import memory_and_energy

    yield from _overview(report, len(report["layers"]), len(report["near_misses"]))
    yield from memory_and_energy(report)
    if "ir" in report:
        yield as_text(report["ir"])


def compiled(report: Report) -> Lines:
    yield from _overview(report, _SUMMARY_ROWS, _SUMMARY_MISSES)
    ordinary = [layer["name"] for layer in report["layers"] if not layer["multiplication_free"]]
    named = _some_of(ordinary)
    if report["target"] == "cuda":
        verdict = (
            f"data is multiplied only in {named}" if ordinary else "no kernel multiplies or divides data"
        )
        verdict += f". {_CUDA_SCOPE}"
    else:
        verdict = (
            f"multiplies only in {named}" if ordinary else "no multiply or divide instruction in the library"
        )
    yield as_text(f"Audit passed: {verdict}.", "green")
    yield as_text(f"Wrote {report['bundle']}")


def ran(report: Report) -> Lines:
    for result in report["outputs"]:
        yield as_text(f"{result['name']} {result['shape']}", "bold")
        if "values" in result:
            yield as_text(result["values"])
    saved = f", saved to {report['saved']}" if report["saved"] else ""
    yield as_text(f"Ran on device {report['device']}{saved}")


def verified(report: Report) -> Lines:
    if report["outputs"]:
        rows = (
            [o["name"], f"{o['values']:,}", f"{o['wrong']:,}", f"{o['error']:.3g}", f"{o['tolerance']:.3g}"]
            for o in report["outputs"]
        )
        yield as_table(["output"], ["values", "wrong", "worst error", "tolerance"], rows)
    yield from map(as_text, report["problems"])
    if report["passed"]:
        yield as_text(
            f"Passed: {report['samples']} samples on device {report['device']} match the model.", "green"
        )
    else:
        yield as_text("Failed: the bundle does not match the model.", "red")


def audited(report: Report) -> Lines:
    def verdict(kernel: Report) -> Text:
        if not kernel["passed"]:
            return as_text("FAILED", "red")
        return (
            as_text("ordinary", "yellow")
            if kernel["multiplies"] or kernel["unknown"]
            else as_text("mul-free", "green")
        )

    rows = (
        [
            k["name"],
            ", ".join(k["layers"]),
            f"{k['instructions']:,}",
            k["multiplies"],
            k["unknown"],
            verdict(k),
        ]
        for k in report["kernels"]
    )
    yield as_table(["function", "layers"], ["instructions", "multiplies", "unknown", "verdict"], rows)
    if not report["unchanged"]:
        yield as_text(f"{report['library']} has changed since it was compiled.", "yellow")
    yield from map(as_text, report["failures"])
    if not report["passed"]:
        yield as_text("Failed: code that should be multiplication-free may multiply.", "red")
    elif report["target"] == "cuda":
        which = (
            "no kernel multiplies or divides"
            if report["multiplication_free"]
            else "only ordinary layers multiply"
        )
        yield as_text(f"Passed: {which} data. {_CUDA_SCOPE}.", "green")
    elif report["multiplication_free"]:
        yield as_text(f"Passed: {report['library']} holds no multiply or divide instruction.", "green")
    else:
        yield as_text("Passed: only the kernels of ordinary layers multiply.", "green")


def targets(report: Report) -> Lines:
    rows = (
        [
            t["name"] + " (default)" * t["default"],
            t["description"],
            ", ".join(t["instruction_sets"]),
            t["device"],
        ]
        for t in report["targets"]
    )
    yield as_table(["target", "for", "vector code", "device here"], [], rows)
