"""The report of `tropc profile` on the terminal."""

from tropc.cli.output import Lines, Report, _table, _text


def _scaled(value: float, unit: str, like: float | None = None) -> str:
    """With the prefix that suits `like`, by default the value itself."""
    size = abs(value if like is None else like)
    scale, prefix = next(((s, p) for s, p in ((1, ""), (1e-3, "m"), (1e-6, "u")) if size >= s), (1e-9, "n"))
    return f"{value / scale:.4g} {prefix}{unit}"


def _timing(label: str, timing: Report) -> str:
    median, p90, p99 = (_scaled(timing[f"{each}_seconds"], "s") for each in ("median", "p90", "p99"))
    return f"{label}: median {median}, 90% within {p90}, 99% within {p99} ({timing['runs']:,} runs)"


def _shares(rows: list[Report], title: str, detail: str) -> Lines:
    total = sum(row["seconds"] for row in rows) or 1
    cells = ([r["name"], r[detail], _scaled(r["seconds"], "s"), f"{r['seconds'] / total:.1%}"] for r in rows)
    yield _table([title, detail], ["time", "share"], cells)


def _bundle(profile: Report) -> Lines:
    where = f"{profile['gpu']} ({profile['image']})" if profile["gpu"] else f"device {profile['device']}"
    yield _text(f"{profile['bundle']}: batch {profile['batch']} on {where}", "bold")
    if profile["kernels"]:
        yield from _shares(profile["kernels"], "kernel", "layer")
        yield from _shares(profile["layers"], "layer", "op")
    if profile["time"]:
        yield _text(_timing("Whole model", profile["time"]))
    if profile["time_from_host"]:
        yield _text(_timing("From host arrays", profile["time_from_host"]))
    if energy := profile["energy"]:
        joules, spread = energy["joules"], energy["uncertainty_joules"]
        yield _text(
            f"Measured energy per sample: {_scaled(joules, 'J')} +/- {_scaled(spread, 'J', joules)}, "
            f"above the GPU's idle {energy['idle_watts']:.1f} W"
        )
    for note in profile["notes"]:
        yield _text(note, "yellow")


def profiled(report: Report) -> Lines:
    for number, profile in enumerate(report["bundles"]):
        if number:
            yield ""
        yield from _bundle(profile)
