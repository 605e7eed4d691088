"""The rewritten model under IREE's llvm-cpu backend, for this processor, on the calling thread."""

import iree.compiler
import iree.runtime
import numpy as np

from tools.benchmark.peers.calls import Call, fastest
from tools.benchmark.peers.iree_model import ENTRY_POINT, Formulation, module_text
from tools.benchmark.workloads import Workload

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
]


def prepare(workload: Workload, propagate_nan: bool = True) -> Call:
    """Without `propagate_nan`, min and max are cheaper, but NaN in the input gives an undefined result."""
    texts = dict.fromkeys(module_text(workload, formulation, propagate_nan) for formulation in Formulation)
    return fastest([_compiled_call(text, workload) for text in texts])


def _compiled_call(text: str, workload: Workload) -> Call:
    binary = iree.compiler.compile_str(text, extra_args=FLAGS)
    config = iree.runtime.Config("local-sync")
    module = iree.runtime.VmModule.copy_buffer(config.vm_instance, binary)
    context = iree.runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
    function = module.lookup_function(ENTRY_POINT)
    shape, float32 = workload.shapes[-1], np.dtype(np.float32)

    # The inputs are copied into buffers that stay bound, which is cheaper than the usual invoker.
    arguments = iree.runtime.VmVariantList(len(workload.inputs()))
    copies = []
    for array in workload.inputs():
        view = iree.runtime.asdevicearray(config.device, array)._buffer_view
        arguments.push_ref(view.ref)
        copies.append((view.map().asarray(array.shape, float32), array))

    def call() -> np.ndarray:
        for mapped, array in copies:
            mapped[...] = array
        results = iree.runtime.VmVariantList(1)
        context.invoke(function, arguments, results)
        return results.get_as_object(0, iree.runtime.HalBufferView).map().asarray(shape, float32)

    return call
