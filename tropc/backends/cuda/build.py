"""From a graph to the files of a CUDA bundle."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tropc.backends.build import Built
from tropc.backends.cuda import nvrtc
from tropc.backends.cuda.audit import audit_images
from tropc.backends.cuda.host import write_host
from tropc.backends.cuda.module import Launch
from tropc.backends.targets import GpuTarget
from tropc.ir.graph import Graph
from tropc.passes.lower import lower
from tropc.passes.pack_constants import pack_constants
from tropc.passes.plan_memory import plan_memory
from tropc.runtime.manifest import Tensor


def build_for_gpu(
    graph: Graph,
    name: str,
    target: GpuTarget,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    folder: Path,
) -> Built:
    nvrtc.supported_architectures()  # a missing extra is refused before the work starts
    from tropc.backends.cuda.codegen import generate

    program, constants = pack_constants(lower(graph, target.gpu))
    arena, ports = (
        plan_memory(program),
        zip(program.inputs + program.outputs, [*inputs, *outputs], strict=True),
    )
    module = generate(name, program, [buffer for buffer, tensor in ports if tensor.batched], target.gpu)
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(partial(nvrtc.compile_image, module.source), target.images)
        images = dict(zip(target.images, compiled, strict=True))
    write_host(folder, name, target, inputs, outputs, program, module, images, constants, arena)

    def functions(launches: Iterable[Launch]) -> list[str]:
        return list(dict.fromkeys(f"{launch.symbol}_{image}" for launch in launches for image in images))

    by_layer: list[list[Launch]] = [[] for _ in program.all_layers]
    for launch in module.launches:
        by_layer[launch.layer].append(launch)
    return Built(
        architecture=target.host.architecture,
        instruction_sets=list(images),
        arena_bytes=arena.size,
        weight_bytes=len(constants.block),
        schedules=[launches[-1].schedule if launches else None for launches in by_layer[:-1]],
        kernels=list(map(functions, by_layer[:-1])),
        multiplying=functions(launch for launch in module.launches if launch.multiplies),
        audit=audit_images(images),
    )
