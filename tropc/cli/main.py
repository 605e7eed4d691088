"""The commands. Each imports what it needs when it runs, so that `--help` is immediate."""

import gc
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tropc.cli import output
from tropc.errors import OUT_OF_MEMORY, CheckFailedError, TropcError
from tropc.formatting import printable
from tropc.version import __version__

CHECK_FAILED, REFUSED = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX file.", readable=False)]
Bundle = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A folder that `tropc compile` wrote.", readable=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Shape = Annotated[
    list[str] | None, typer.Option(metavar="x=1,3,32,32", help="Fix an input's symbolic sizes. Repeatable.")
]
Device = Annotated[
    str | None,
    typer.Option(
        help="local, emulator, ssh://user@host:port or adb://serial. By default, local if it runs here."
    ),
]
Threads = Annotated[int, typer.Option(help="CPU threads that share the work of each call.")]
EnergyTable = Annotated[
    Path | None,
    typer.Option(metavar="FILE.toml", help="Your own prices for estimated energy.", readable=False),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tropc {__version__}")
        raise typer.Exit


@app.callback()
def tropc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile tropical neural networks to multiplication-free machine code."""


@app.command("compile")
def compile_(
    model: Model,
    target: Annotated[str, typer.Option(help="See `tropc targets`.")] = "native",
    cpu: Annotated[
        str | None, typer.Option(help="Compile for one CPU, such as cortex-a53, or for GPUs: sm_87,sm_90.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="For target cuda, the CPU beside the GPU: x86 or arm.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--output", "-o", help="The bundle's folder. By default, its name.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Prefix of files and C symbols. By default, the file's stem.")
    ] = None,
    shape: Shape = None,
    precision: Annotated[str, typer.Option(help="The arithmetic: fp32, fp16, int16 or int8.")] = "fp32",
    calibrate: Annotated[
        Path | None,
        typer.Option(
            metavar="SAMPLES",
            help="Typical inputs, .npy or .npz, from which integer ranges follow.",
            readable=False,
        ),
    ] = None,
    input_range: Annotated[
        str | None,
        typer.Option(metavar="LO:HI", help="The inputs' range, in place of samples. Bounds the error."),
    ] = None,
    mul_free: Annotated[
        bool, typer.Option("--mul-free", help="Replace every multiply with shifts, adds and tables.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time layouts and tiles on the device, and store the winners.")
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(help="Where to tune: local, the default, ssh://user@host:port or adb://serial."),
    ] = None,
    tune_seconds: Annotated[
        float | None, typer.Option(metavar="S", help="How long to tune at most. By default, 60.")
    ] = None,
    tuning: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The tuning file. By default, MODEL.tropc-tuning.json.", readable=False
        ),
    ] = None,
    no_tuning: Annotated[bool, typer.Option("--no-tuning", help="Ignore any tuning file.")] = False,
    json: Json = False,
) -> None:
    """Compile an ONNX model to a bundle, and audit its machine code."""
    from tropc.compiler import compile
    from tropc.tuning.options import tuning_file

    manifest = compile(
        model,
        target,
        cpu=cpu,
        host=host,
        output=folder,
        name=name,
        shape=shape,
        precision=precision,
        calibrate=calibrate,
        input_range=input_range,
        mul_free=mul_free,
        tune=tune,
        device=device,
        tune_seconds=tune_seconds,
        tuning=tuning,
        no_tuning=no_tuning,
        progress=lambda line: print(printable(line), file=sys.stderr, flush=True),
    )
    report = manifest.as_json() | {"bundle": str(folder or manifest.name)}
    if manifest.tuning:
        report["tuning_file"] = str(tuning_file(model, tuning, tune=tune, no_tuning=no_tuning))
    output.show(report, output.compiled, json=json)


@app.command()
def inspect(
    path: Annotated[
        Path, typer.Argument(metavar="MODEL.onnx|BUNDLE", help="A model or a bundle.", readable=False)
    ],
    shape: Shape = None,
    ir: Annotated[
        bool, typer.Option("--ir", help="Print a model's operations after lifting and fusion.")
    ] = False,
    energy_table: EnergyTable = None,
    json: Json = False,
) -> None:
    """List the layers of a model or bundle, with shapes, op counts, memory and estimated energy."""
    from tropc.inspection import inspect_model, with_energy
    from tropc.profiling.prices import read_prices
    from tropc.runtime.manifest import read_manifest

    if path.is_dir() and (shape or ir):
        raise TropcError(
            "--shape and --ir apply to an ONNX file, not to a bundle. Inspect the model instead."
        )
    prices = read_prices(energy_table)
    report = read_manifest(path).as_json() if path.is_dir() else inspect_model(path, shape, ir=ir)
    output.show(with_energy(report, prices), output.inspected, json=json)


@app.command()
def run(
    bundle: Bundle,
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUT", help=".npy, or .npz keyed by input name.", readable=False)
    ],
    save_to: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save an .npz keyed by output name.", readable=False)
    ] = None,
    device: Device = None,
    threads: Threads = 1,
    json: Json = False,
) -> None:
    """Run a bundle on arrays from a file."""
    from tropc.runtime import load
    from tropc.runtime.arrays import check_output_path, read_inputs, write_outputs

    if save_to:  # before a run that may take minutes
        check_output_path(save_to)
    network = load(bundle, threads, device)
    results = network.run(read_inputs(inputs, network.inputs))
    outputs = {tensor.name: array for tensor, array in zip(network.outputs, results, strict=True)}
    if save_to:
        write_outputs(save_to, outputs)
    described = [
        {"name": name, "shape": list(array.shape)} | ({} if save_to else {"values": array})
        for name, array in outputs.items()
    ]
    report = {"device": network.device, "saved": save_to and str(save_to), "outputs": described}
    output.show(report, output.ran, json=json, indent=1 if save_to else None)


@app.command()
def verify(
    bundle: Bundle,
    model: Model,
    inputs: Annotated[
        Path | None, typer.Option(metavar="SAMPLES", help=".npy or .npz. By default, seeded random inputs.")
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Check a bundle's results against onnxruntime's on the original file."""
    from tropc.verification import verify

    result = verify(bundle, model, inputs=inputs, device=device)
    output.show({"passed": result.passed, **asdict(result)}, output.verified, json=json)
    raise typer.Exit(0 if result.passed else CHECK_FAILED)


@app.command()
def audit(bundle: Bundle, json: Json = False) -> None:
    """Count the multiply instructions in each function of a bundle's library."""
    from tropc.inspection import audit_bundle

    report = audit_bundle(bundle)
    output.show(report, output.audited, json=json)
    raise typer.Exit(0 if report["passed"] else CHECK_FAILED)


@app.command()
def profile(
    bundles: Annotated[
        list[Path],
        typer.Argument(metavar="BUNDLE...", help="Folders that `tropc compile` wrote.", readable=False),
    ],
    device: Device = None,
    batch: Annotated[int, typer.Option(help="Samples in each call.")] = 1,
    threads: Threads = 1,
    core: Annotated[int | None, typer.Option(help="The core to pin to. By default, the fastest.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to measure each time, after a warm-up.")] = 0.5,
    instructions: Annotated[
        bool | None,
        typer.Option(help="Count ARM instructions in the emulator. By default, unless that takes minutes."),
    ] = None,
    energy_table: EnergyTable = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print each layer by type, and the executed lanes.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page of charts.", readable=False)
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every figure as CSV.", readable=False)
    ] = None,
    json: Json = False,
) -> None:
    """Report each layer's operations, instructions, time and energy, and compare bundles."""
    from tropc.cli.profile_output import profiled
    from tropc.profiling.report import profile

    report = profile(
        bundles,
        device=device,
        batch=batch,
        threads=threads,
        core=core,
        seconds=seconds,
        instructions=instructions,
        energy_table=energy_table,
        html=html,
        csv=csv,
    )
    output.show(report, partial(profiled, details=details), json=json)


@app.command()
def targets(json: Json = False) -> None:
    """List what tropc can compile for."""
    from tropc.inspection import list_targets

    output.show({"targets": list_targets()}, output.targets, json=json)


def main() -> None:
    # TVM loads PyTorch if it can, which takes a second, and no command uses it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    gc.set_threshold(100_000)  # collections during the imports took a tenth of a small compile
    # Unwind on these as on Ctrl-C, so that a half-replaced bundle is put back.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app(prog_name="tropc")
    except TropcError as error:
        print(f"tropc: {printable(str(error))}", file=sys.stderr)
        sys.exit(CHECK_FAILED if isinstance(error, CheckFailedError) else REFUSED)
    except MemoryError:
        print(f"tropc: {OUT_OF_MEMORY}", file=sys.stderr)
        sys.exit(REFUSED)
