"""What the launcher asks of the driver, and what it does when the driver says no."""

import ctypes
import gc
from itertools import count

import numpy as np
import pytest

from tests.runtime import cuda_bundles
from tests.runtime.cuda_bundles import captured, chain_result, driver_calls, new_stream, samples
from tropc import TropcError
from tropc.backends.cuda.host import KEPT_GRAPHS
from tropc.backends.cuda.module import Module
from tropc.runtime import load
from tropc.runtime.cuda.device import CudaDevice, GpuError
from tropc.runtime.cuda.emulator import EmulatedCudaDevice, emulated_library, machine_of
from tropc.runtime.manifest import read_manifest
from tropc.runtime.network import IndexOutOfRangeError
from tropc.runtime.status import Status

OUT_OF_MEMORY, NO_BINARY, UNKNOWN = 2, 209, 999
TABLE = np.float32([5, 6, 7, 8, 9])


@pytest.fixture
def network(chain):
    return load(chain, device="emulator")


def pair(network, batch, seed=0):
    return [network.to_gpu(samples(batch, seed))], [network.to_gpu(np.zeros_like(samples(batch)))]


def assert_computed(inputs, outputs):
    np.testing.assert_array_equal(outputs[0].numpy(), chain_result(inputs[0].numpy()))


def start(bundle, gpu=0, **machine):
    manifest = read_manifest(bundle)
    library = emulated_library(bundle, manifest)
    for field, value in machine.items():
        setattr(machine_of(library), field, value)
    return EmulatedCudaDevice(manifest, library, gpu)


def invoke(device, x):
    """On the device's lasting context, as on a real GPU."""
    y = np.empty_like(x)
    assert CudaDevice.run(device, len(x), [x, y]) == Status.OK
    return y


def test_one_context_takes_every_batch_and_uploads_its_weights_once(network):
    with driver_calls(network.launcher.machine) as calls:
        for batch in (1, 2, 3, 4, 1, 5, 11, 2):
            x = samples(batch, batch)
            np.testing.assert_array_equal(invoke(network.launcher, x), chain_result(x))
    passes = 1 + 1 + 1 + 1 + 1 + 2 + 3 + 1
    assert calls.count("cuMemcpyHtoDAsync_v2") == calls.count("cuGraphLaunch") == passes
    assert not {"cuLaunchKernel", "cuModuleLoadData"} & {*calls}


def test_a_repeated_call_only_launches_its_graph(network):
    launches = [network.bind(*pair(network, 1 + n % 4, n)) for n in range(KEPT_GRAPHS)]
    for launch in launches:
        launch()
    with network.launcher.gpu.current(), driver_calls(network.launcher.machine) as calls:
        for launch in launches:
            launch()
    assert calls == ["cuCtxGetCurrent", "cuStreamIsCapturing", "cuGraphLaunch"] * KEPT_GRAPHS


def test_beyond_the_kept_graphs_only_the_launches_that_moved_are_updated(network):
    pairs = [pair(network, 3, seed) for seed in range(KEPT_GRAPHS + 2)]
    with driver_calls(network.launcher.machine) as calls:
        for each in pairs:
            network.run_on_device(*each)
    assert calls.count("cuGraphInstantiateWithFlags") == KEPT_GRAPHS
    assert calls.count("cuGraphExecKernelNodeSetParams_v2") == 2 * 2
    pairs.append(pair(network, 1))
    network.run_on_device(*pairs[-1])
    for each in pairs:
        assert_computed(*each)


@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (4, 0), (0, 8), (12, 4)])
@pytest.mark.parametrize("batch", [1, 4, 9])
def test_misaligned_tensors_give_right_results(network, x_offset, y_offset, batch):
    x = samples(batch)
    source = network.to_gpu(np.append(np.zeros(x_offset // 4, np.float32), x))
    target = network.to_gpu(np.zeros(y_offset // 4 + x.size, np.float32))
    network.launcher.bind(
        batch, [source.address + x_offset, target.address + y_offset], 0, pytest.fail, None
    )()
    np.testing.assert_array_equal(target.numpy(), np.append(np.zeros(y_offset // 4), chain_result(x)))


def test_a_later_pass_may_start_at_a_misaligned_sample(tmp_path):
    network = load(cuda_bundles.chain(tmp_path, most_samples=3), device="emulator")
    network.run_on_device(*(tensors := pair(network, 8)))
    assert_computed(*tensors)


def test_streams_take_turns_with_the_workspace(network):
    tensors, machine = pair(network, 1), network.launcher.machine
    first, second = (new_stream(network.launcher.gpu) for _ in range(2))

    def ordering(stream):
        with driver_calls(machine) as calls:
            network.run_on_device(*tensors, stream=stream)
        short = {"cuEventRecord": "mark", "cuStreamWaitEvent": "wait", "cuGraphLaunch": "run"}
        assert not any("Synchronize" in call for call in calls)
        return " ".join(short[call] for call in calls if call in short)

    assert list(map(ordering, (0, 0, first, first, second))) == [
        *("run", "run", "mark wait run mark", "run mark", "wait run mark")
    ]
    network.launcher.gpu.call("cuStreamDestroy_v2", ctypes.c_void_p(second))
    assert ordering(0) == "wait run"


def test_a_captured_call_can_be_replayed_after_the_context_has_grown(network):
    gpu, tensors = network.launcher.gpu, pair(network, 1)
    stream = new_stream(gpu)
    with captured(gpu, stream) as replay:
        network.run_on_device(*tensors, stream=stream)
    assert not tensors[1][0].numpy().any()
    network.run_on_device(*pair(network, 4))
    replay()
    assert_computed(*tensors)


def test_growing_during_a_capture_is_refused_without_spoiling_it(network):
    gpu, tensors = network.launcher.gpu, pair(network, 2)
    stream = new_stream(gpu)
    with captured(gpu, stream), pytest.raises(TropcError, match="once at that batch before capturing"):
        network.run_on_device(*tensors, stream=stream)


def test_an_index_out_of_range_is_reported_for_that_call_alone(gather):
    network = load(gather, device="emulator")
    good, bad = np.int64([[4], [0], [2]]), np.int64([[5], [0], [2]])
    for place in (np.asarray, network.to_gpu):
        with pytest.raises(IndexOutOfRangeError):
            network(place(TABLE[None]), place(bad))
        y = network(place(TABLE[None]), place(good))
        assert (y if place is np.asarray else y.numpy()).tolist() == [[9], [5], [7]]


def test_a_model_that_checks_indices_can_be_captured(gather):
    network = load(gather, device="emulator")
    table, index, y = map(network.to_gpu, (TABLE[None], np.int64([[3]]), np.float32([[0]])))
    stream = new_stream(network.launcher.gpu)
    with captured(network.launcher.gpu, stream) as replay:
        network.run_on_device([table, index], [y], stream)
    replay()
    assert y.numpy().tolist() == [[8]]


def test_a_model_with_no_work_and_no_values_runs(tmp_path):
    ports = [cuda_bundles.port("x", 0), cuda_bundles.port("y", 0)]
    network = load(cuda_bundles.write_bundle(tmp_path, Module("", (), 4), ports), device="emulator")
    x = np.zeros((5, 0), np.float32)
    assert network(x).shape == network(network.to_gpu(x)).shape == (5, 0)


@pytest.mark.parametrize(
    ("capability", "image"),
    {80: "sm_80", 87: "sm_87", 89: "sm_80", 90: "sm_90", 103: "sm_100", 120: "compute_90"}.items(),
)
def test_each_gpu_gets_its_best_image(chain, capability, image):
    assert start(chain, capability=capability).image == image


def test_ptx_stands_in_for_machine_code_that_the_driver_refuses(chain):
    with driver_calls((device := start(chain)).machine) as calls:
        EmulatedCudaDevice(read_manifest(chain), device._library)
    refused = calls.index("cuModuleLoadData") + 1
    assert start(chain, failing_call=refused, failing_result=NO_BINARY).image == "compute_90"


@pytest.mark.parametrize(
    ("machine", "status", "message"),
    [
        ({"has_driver": 0}, Status.NO_DRIVER, "libcuda.so.1, is missing.*--device emulator"),
        ({"failing_call": 1, "failing_result": 34}, Status.NO_DRIVER, "cuInit returned 34"),
        ({"gpus": 0}, Status.NO_DEVICE, r"no such GPU \(cuInit returned 100\).*CUDA_VISIBLE_DEVICES"),
        ({"gpu": 1}, Status.NO_DEVICE, "cuDeviceGet returned 101"),
        (
            {"capability": 75},
            Status.UNSUPPORTED_GPU,
            "holds sm_100, .*compute_90. Compile it with --cpu sm_75",
        ),
        ({"free_bytes": 100}, Status.OUT_OF_MEMORY, "out of memory.*smaller batch"),
        ({"failing_call": 1, "failing_result": 803}, Status.DRIVER_ERROR, "cuInit returned 803"),
    ],
)
def test_each_obstacle_has_its_status(chain, machine, status, message):
    with pytest.raises(GpuError, match=message) as caught:
        start(chain, **machine)
    assert caught.value.status is status


def test_a_context_survives_running_out_of_memory(chain):
    device = start(chain)
    held, device.machine.free_bytes = device.machine.held, 600
    with pytest.raises(GpuError, match="out of memory"):
        invoke(device, samples(4))
    assert device.machine.held == held
    np.testing.assert_array_equal(invoke(device, samples(1)), chain_result(samples(1)))


def test_the_callers_context_stays_current(chain):
    device = start(chain, gpu=1, gpus=2)
    other = EmulatedCudaDevice(read_manifest(chain), device._library, 0)
    with other.gpu.current() as driver:
        before = driver.new_handle("cuCtxGetCurrent").value
        device.run(1, [samples(1), samples(1)])
        assert driver.new_handle("cuCtxGetCurrent").value == before
    assert driver.new_handle("cuCtxGetCurrent").value is None


def test_dropping_a_network_frees_everything(chain):
    network = load(chain, device="emulator")
    library, launch = network.launcher._library, network.bind(*pair(network, 3))
    del network
    launch()
    assert machine_of(library).held
    del launch
    gc.collect()
    assert not machine_of(library).held


@pytest.mark.parametrize(
    ("result", "status"), [(UNKNOWN, Status.DRIVER_ERROR), (OUT_OF_MEMORY, Status.OUT_OF_MEMORY)]
)
@pytest.mark.parametrize("model", ["chain", "gather"])
def test_any_driver_call_may_fail(request, model, result, status):
    """Each is reported with its code, the same call then succeeds, and nothing leaks."""
    network = load(request.getfixturevalue(model), device="emulator")
    machine, gpu, functions = network.launcher.machine, network.launcher.gpu, network.launcher._functions
    inputs = [samples(5)] if model == "chain" else [TABLE[None], np.int64([[4], [3], [2], [1], [0]])]
    want, on_gpu = network(*inputs), list(map(network.to_gpu, inputs))
    y, roomy = np.zeros_like(want), network.to_gpu(np.zeros(want.size + 4 * KEPT_GRAPHS + 1, np.float32))
    arena, context = ctypes.create_string_buffer(functions["arena_bytes"](1, 1)), (ctypes.c_void_p * 2)()
    host = network.launcher._tables([array.ctypes.data for array in (*inputs, y)])
    stream, recording, graph = new_stream(gpu), new_stream(gpu), ctypes.c_void_p()
    times = ctypes.create_string_buffer(1000)

    def enqueue(batch, offset, stream):
        tables = network.launcher._tables([*(array.address for array in on_gpu), roomy.address + offset])
        return "enqueue", batch, *tables, stream

    steps = [
        ("init_on", arena, len(arena), 1, 0),
        enqueue(1, 0, 0),
        ("reserve", 5),
        *(enqueue(1, 16 * n, stream * (n % 2)) for n in range(KEPT_GRAPHS + 1)),
        enqueue(5, 4, stream),
        enqueue(1, 0, recording),
        ("profile", 5, *host, times),
        ("invoke", 5, *host),
    ]

    def reported(returned):
        name = ctypes.c_char_p()
        assert (returned, functions["driver_error"](arena, ctypes.byref(name))) == (status, result)
        return name.value.decode()

    held, failed, machine.failing_result = machine.held, set(), result
    for number in count(1):
        y[:], machine.calls, machine.failing_call, reports = 0, 0, number, []
        for function, *arguments in steps:
            if arguments[-1] == recording:
                with cuda_bundles.uncounted(machine):
                    gpu.call("cuStreamBeginCapture_v2", ctypes.c_void_p(recording), 0)
            if returned := functions[function](context, *arguments):
                reports.append(reported(returned))
                assert functions[function](context, *arguments) == Status.OK
            if arguments[-1] == recording:
                with cuda_bundles.uncounted(machine):
                    gpu.call("cuStreamEndCapture", ctypes.c_void_p(recording), ctypes.byref(graph))
                    gpu.call("cuGraphDestroy", graph)
        functions["destroy"](context)
        if functions["driver_error"](arena, None):
            reports.append(reported(status))
        reached, machine.failing_call = machine.calls >= number, 0
        assert (len(reports), machine.held) == (reached, held)
        assert gpu.driver.new_handle("cuCtxGetCurrent").value is None
        np.testing.assert_array_equal(y, want)
        failed |= {*reports}
        if not reached:
            break
    unused = {"chain": {"cuMemsetD32Async"}, "gather": {"cuEventRecord", "cuStreamWaitEvent"}}[model]
    assert failed == cuda_bundles.driver_functions() - unused
