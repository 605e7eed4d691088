"""The reports of `tropc inspect`, `audit` and `targets`, as plain data."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tropc.backends.selection import NATIVE, cuda_target, native_target
from tropc.backends.targets import CUDA, NEON, TARGETS
from tropc.errors import TropcError
from tropc.profiling.estimates import energy_model, with_estimates
from tropc.profiling.prices import Prices
from tropc.runtime import host
from tropc.runtime.manifest import digest, read_file, read_manifest

if TYPE_CHECKING:
    from tropc.frontend.shapes import ShapeOption


def inspect_model(path: Path, shape: "ShapeOption" = None, *, ir: bool = False) -> dict[str, Any]:
    from tropc.description import describe_layers, describe_near_misses, describe_port
    from tropc.ir.counts import count
    from tropc.ir.printer import format_graph
    from tropc.ir.work import peak_tensor_bytes
    from tropc.pipeline import load_graph

    graph = load_graph(path, shape)
    layers = describe_layers(graph, graph)
    return {
        "name": path.stem,
        "inputs": [asdict(describe_port(port)) for port in graph.inputs],
        "outputs": [asdict(describe_port(port)) for port in graph.outputs],
        "weight_bytes": sum(layer["weight_bytes"] for layer in layers),
        "peak_tensor_bytes": peak_tensor_bytes(graph),
        "layers": layers,
        "near_misses": describe_near_misses(graph),
        "totals": count(graph.operations),
        "multiplication_free": all(layer["multiplication_free"] for layer in layers),
    } | ({"ir": format_graph(graph)} if ir else {})


def with_energy(report: dict[str, Any], prices: Prices) -> dict[str, Any]:
    """`report` is a model's or a bundle's. A model has no target yet, so it gets the vectors of ARM."""
    widths = report.get("vector_bytes", [NEON.unit.bytes])
    if not widths:  # an earlier tropc compiled it
        return report | {"estimated_energy": None}
    return (
        report | with_estimates(report["layers"], widths[0], prices) | {"energy_model": energy_model(prices)}
    )


def audit_bundle(folder: Path) -> dict[str, Any]:
    """Read the library as it is now, whether or not it has changed since the compile."""
    from tropc.backends.audit import audit_library

    manifest = read_manifest(folder)
    libraries = {file: read_file(folder, file) for file in manifest.libraries}
    try:
        # A CUDA bundle's host code computes grid sizes, never touches a value, and is not audited.
        if manifest.target == CUDA.name:
            from tropc.backends.cuda.audit import audit_images, images_in

            audit = audit_images(images_in(libraries[manifest.library]))
        else:
            audit = audit_library(*libraries.values())
    except TropcError as error:
        raise TropcError(
            f"cannot audit {folder / manifest.library}: {error}. Compile the model again."
        ) from error
    failures = audit.failures(manifest.multiplying_kernels, manifest.layers)
    explained = [audit.explain(name) for name in failures]
    # A static library holds the same objects, so it is as clean as long as it is the compiler's.
    explained += [
        f"{file}: changed since it was compiled, so the audit does not cover it"
        for file in manifest.archives
        if digest(read_file(folder, file)) != manifest.files[file]
    ]
    kernels = [
        {
            "name": name,
            "layers": [layer["name"] for layer in manifest.layers if name in layer["kernels"]],
            "instructions": found.instructions,
            "multiplies": found.multiplies.total(),
            "unknown": found.unknown.total(),
            "mnemonics": dict(found.multiplies + found.unknown),
            "may_multiply": name in manifest.multiplying_kernels,
            "passed": name not in failures,
        }
        for name, found in audit.functions.items()
    ]
    return {
        "library": manifest.library,
        "target": manifest.target,
        "architecture": manifest.architecture,
        "unchanged": all(digest(content) == manifest.files[file] for file, content in libraries.items()),
        "passed": not explained,
        "failures": explained,
        "multiplication_free": all(found.is_clean for found in audit.functions.values()),
        "multiplies": sum(found.multiplies.total() for found in audit.functions.values()),
        "kernels": kernels,
    }


def list_targets() -> list[dict[str, Any]]:
    cpus = [
        {
            "name": target.name,
            "description": target.description,
            "triple": target.triple,
            "instruction_sets": list(
                dict.fromkeys(each.name for part in target.slices for each in part.instruction_sets)
            ),
            "device": "local"
            if host.runs_bundle(target.system, target.architecture, target.instruction_sets[-1].name)
            else "emulator",
            "default": target.name == NATIVE,
        }
        for target in filter(None, (native_target(), *TARGETS.values()))
    ]
    gpu = {
        "name": CUDA.name,
        "description": CUDA.description,
        "triple": cuda_target().host.triple,
        "instruction_sets": list(CUDA.images),
        "device": "local" if host.has_gpu() else "emulator",
        "default": False,
    }
    return [*cpus, gpu]
