"""From a graph to the files of a CUDA bundle."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tropc.backends.build import Built
from tropc.backends.cuda import nvrtc
from tropc.backends.cuda.audit import audit_images
from tropc.backends.cuda.host import write_host
from tropc.backends.cuda.kernel_statistics import spilling_kernels
from tropc.backends.cuda.module import Launch
from tropc.backends.targets import GpuTarget
from tropc.ir.graph import Graph
from tropc.passes.lower import lower
from tropc.passes.pack_constants import pack_constants
from tropc.passes.plan_memory import plan_memory
from tropc.passes.words import in_words
from tropc.runtime.manifest import Tensor

_WARP_BYTES = 128  # one instruction works on a register of each of 32 threads


def _image_without_spills(source: str, architecture: str) -> bytes:
    """NVIDIA's assembler may spill registers to fit one more block, unless told that one is enough."""
    image = nvrtc.compile_image(source, architecture)
    if not architecture.startswith("sm_") or not (symbols := spilling_kernels(image)):
        return image
    bounds = rf"(__launch_bounds__\(\d+)(\) (?:{'|'.join(symbols)})\()"
    return nvrtc.compile_image(re.sub(bounds, r"\1, 1\2", source), architecture)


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

    encoded = in_words(graph, target.gpu)
    program, constants = pack_constants(lower(encoded, target.gpu))
    arena, ports = plan_memory(program), program.inputs + program.outputs
    batched = [buffer for buffer, tensor in zip(ports, [*inputs, *outputs], strict=True) if tensor.batched]
    module = generate(name, program, graph.layer_numbers(encoded.operations), batched, target.gpu)
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(partial(_image_without_spills, module.source), target.images)
        images = dict(zip(target.images, compiled, strict=True))
    write_host(folder, name, target, inputs, outputs, program, module, images, constants, arena)

    def functions(launches: Iterable[Launch]) -> list[str]:
        return list(dict.fromkeys(f"{launch.symbol}_{image}" for launch in launches for image in images))

    by_layer: list[list[Launch]] = [[] for _ in graph.layers()]
    for launch in module.launches:
        if launch.layer is not None:
            by_layer[launch.layer].append(launch)
    return Built(
        architecture=target.host.architecture,
        instruction_sets=list(images),
        arena_bytes=arena.size,
        weight_bytes=len(constants.block),
        schedules=[launches[-1].schedule if launches else None for launches in by_layer],
        kernels=list(map(functions, by_layer)),
        multiplying=functions(launch for launch in module.launches if launch.multiplies),
        audit=audit_images(images),
        encoded=encoded,
        copies_outputs=bool(program.closing.steps),
        vector_bytes=[_WARP_BYTES] * len(images),
    )
