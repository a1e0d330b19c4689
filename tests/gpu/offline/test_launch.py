"""NVRTC's build, launched from the C++ nodes through a stand-in for the driver.

The CPU's tensors take the place of the GPU's.
"""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cuda.pathfinder import find_nvidia_header_directory
from torch import nn

import safe_ops
from safe_ops._build.targets import SOURCES
from safe_ops._kernels import native
from safe_ops._kernels.check import check

from ...fusion import test_other_norms as fusion_tests
from ...harness import DTYPES, assert_same, values
from ...kernels.contract import Contract, NormContract, PoolContract
from ...ops import test_group_norm as group_tests
from ...ops import test_norm as norm_tests
from ...ops.test_values import compare
from ...table import each_op
from .. import random_norms

OUT_OF_MEMORY = 2


class State(ctypes.Structure):
    names = "device stream next_error launches modules most_threads last_device last_stream"
    _fields_ = (
        *((name, ctypes.c_int64) for name in names.split()),
        ("architecture", ctypes.c_int64 * 2),
        ("multiprocessors", ctypes.c_int64),
    )


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("stand_in_driver.cpp")
    includes = [f"-I{SOURCES}", f"-I{find_nvidia_header_directory('cudart')}"]
    command = ["g++", "-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", *includes]
    subprocess.run([*command, "-fno-gnu-unique", source, "-o", library], check=True)
    return str(library)


@pytest.fixture(autouse=True)
def _two_architectures(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8 + device.index, 0))


@pytest.fixture
def state(driver, monkeypatch):
    """Two GPUs that nothing has been launched on yet."""
    assert safe_ops.active_backend("cpu") == "cpp"
    monkeypatch.setattr(native, "DRIVER", driver)
    monkeypatch.setattr(native, "TORCH_CUDA", driver)
    for index in (0, 1):
        extension = native.load_nvrtc_build(torch.device("cuda", index))
    state = State.in_dll(ctypes.CDLL(driver), "state")
    ctypes.memset(ctypes.byref(state), 0, ctypes.sizeof(state))
    state.multiprocessors = 132
    loops = extension.set_kernels("cpu", extension.set_kernels("cuda:0", 0))
    yield state
    extension.set_kernels("cpu", loops)


class TestKernels(Contract, NormContract, PoolContract):
    @pytest.fixture
    def kernels(self, state, monkeypatch, request):
        monkeypatch.setattr(native.load_cpu(), "target", "stand-in driver", raising=False)
        yield native.load_cpu()
        is_dilated = "(2, 2))" in request.node.name  # A GPU leaves that pooling to stock.
        assert state.launches or is_dilated


def test_passes_the_check_that_first_use_makes(state):
    check(native.load_cpu(), torch.device("cpu"))
    assert state.launches > 48 and state.modules == 1


@each_op()
@pytest.mark.parametrize("inplace", [False, True])
def test_every_op_equals_stock(state, op, inplace):
    for dtype in DTYPES:
        compare(op, values(3, 5, 37, dtype=dtype), lambda x: x.transpose(0, 1), inplace)
    assert state.launches


def test_launches_on_the_current_device_and_its_stream(state):
    for device, stream in [(0, 0), (1, 0x7F00_0000_0000), (0, 0x1000), (1, 0)]:
        state.device, state.stream = device, stream
        safe_ops.relu(torch.ones(3))
        assert (state.last_device, state.last_stream) == (device, stream + device)
    assert state.modules == 2 and list(state.architecture) == [80, 90]


def test_thread_with_no_context_is_left_with_none(state, driver):
    def work():
        out = safe_ops.relu(-torch.ones(3))
        return out.tolist(), ctypes.CDLL(driver).context_depth()

    with ThreadPoolExecutor(4) as threads:
        assert [threads.submit(work).result() for _ in range(8)] == [([0, 0, 0], 0)] * 8
    assert state.modules == 1


def test_error_is_raised_with_nothing_written_and_can_be_got_over(state, driver):
    x = -torch.ones(3, requires_grad=True)
    for error, text in [
        (OUT_OF_MEMORY, "cuModuleLoadData: out of memory"),
        (999, "cuLaunchKernel: error 999"),
    ]:
        state.next_error = error
        with pytest.raises(RuntimeError, match=text):
            safe_ops.relu(x, inplace=True)
        assert x.tolist() == [-1] * 3 and x.grad_fn.name() == "NegBackward0"
        assert safe_ops.relu(x).tolist() == [0] * 3 and not ctypes.CDLL(driver).context_depth()
    state.device = 2
    with pytest.raises(RuntimeError, match="no kernels are loaded for device 2"):
        safe_ops.relu(x)


def test_missing_driver_is_an_error(monkeypatch):
    monkeypatch.setattr(native, "DRIVER", "libno-such-driver.so")
    with pytest.raises(RuntimeError, match="libno-such-driver"):
        native.load_nvrtc_build(torch.device("cuda", 0))


def test_torchs_own_library_has_what_the_launcher_needs(driver, monkeypatch):
    monkeypatch.setattr(native, "DRIVER", driver)
    assert native.load_nvrtc_build(torch.device("cuda", 0)).set_kernels("cuda:0", 0)
    assert not torch.cuda.is_initialized()


def test_empty_tensor_launches_nothing(state):
    safe_ops.relu(torch.ones(0, requires_grad=True)).sum().backward()
    assert state.launches == 0


@pytest.mark.parametrize("kernel", [2, 3, 5])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_equals_stock(state, kernel, layout):
    x = torch.randn(2, 8, 11, 11).contiguous(memory_format=layout).requires_grad_()
    out = safe_ops.relu_max_pool2d(x, kernel)
    (grad,) = torch.autograd.grad(out, x, out.detach())
    assert state.launches
    wanted = F.max_pool2d(x.relu(), kernel)
    assert_same((out, grad), (wanted, torch.autograd.grad(wanted, x, wanted.detach())[0]))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(6, 20, 7, 7), (6, 20, 67, 67), (6, 24, 67, 67)])
def test_fused_norm_is_as_accurate_as_stock_at_a_large_mean(state, layout, shape):
    case = norm_tests.make(
        (300 + torch.randn(shape)).contiguous(memory_format=layout), residual=True
    )
    norm_tests.assert_as_accurate(norm_tests.results(safe_ops.batch_norm_act, case), case)
    assert state.launches


@pytest.mark.parametrize("count", [4, 108])
def test_blocks_that_sum_follow_the_devices_multiprocessors(state, count):
    state.multiprocessors = count
    x = torch.randn(8, 128, 64, 64).contiguous(memory_format=torch.channels_last).requires_grad_()
    first, second = (safe_ops.batch_norm_act(x, None, None, training=True) for _ in range(2))
    assert torch.equal(first, second)
    weight = torch.ones(128, requires_grad=True)
    out = safe_ops.batch_norm_act(x.detach(), None, None, weight, training=True)
    state.most_threads = 0
    torch.autograd.grad(out, weight, out.detach())  # This only sums.
    assert state.most_threads == max(2 * count, 16) * 256  # The weight's gradient takes 16 blocks.


@pytest.mark.parametrize("seed", range(60))
def test_norm_of_a_random_shape(state, seed):
    random_norms.compare(seed, most_channels=160)


@pytest.mark.parametrize("activation", [None, "relu6", "leaky_relu", "silu", "mish"])
def test_norms_with_frozen_arguments_and_later_activations(state, activation):
    for training in (True, False):
        norm_tests.test_any_argument_may_be_frozen_or_absent(None, activation, training)
    group_tests.test_any_argument_may_be_frozen_and_the_parameters_absent(activation)
    group_tests.test_is_as_accurate_as_stock(activation, torch.bfloat16)
    for is_last in (False, True):
        fusion_tests.test_runs_fused_with_stocks_results(
            "group", nn.LeakyReLU, fusion_tests.Called, is_last
        )
    assert state.launches


@pytest.mark.parametrize(
    "shape", [(3, 1, 1, 11), (3, 1, 7, 11), (7, 11), (5, 7, 1), (1,), (3, 1, 7, 1), (5, 1, 11)]
)
@pytest.mark.parametrize("inplace", [False, True])
def test_broadcast_mask(state, shape, inplace):
    leaf, mask = torch.randn(3, 5, 7, 11, requires_grad=True), torch.rand(shape) < 0.5
    x = leaf.contiguous(memory_format=torch.channels_last) * 1 if inplace else leaf
    wanted = x.masked_fill(mask, 2.0)
    out = safe_ops.masked_fill(x, mask, 2.0, inplace=inplace)
    grads = [torch.autograd.grad(y, leaf, leaf.detach(), retain_graph=True) for y in (out, wanted)]
    assert torch.equal(out, wanted) and torch.equal(*grads[0], *grads[1]) and state.launches
    # This one unfolds what the forward has saved.
    assert torch.equal(*torch.autograd.grad(out, leaf, leaf, create_graph=True), *grads[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_top_k_takes_a_negative_nan_and_the_first_of_two_zeros(state, dtype):
    x = torch.tensor([-0.0, -1, 0.0, torch.nan, -0.0]).to(dtype)
    x[3] = x[3].copysign(x[1])
    assert x[3].signbit() and safe_ops.scatter_onehot(x, k=2, hard=True).tolist() == [1, 0, 0, 1, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((3, 3000, 5), 1), ((7, 32_000), 1), ((65, 9), 0)])
def test_one_hot_copies_as_it_scans(state, dtype, shape, dim):
    x = values(*shape, dtype=dtype)
    with torch.profiler.profile() as profiler:
        out = safe_ops.scatter_onehot(x, dim)
    assert_same(out, x.scatter(dim, x.argmax(dim, keepdim=True), 1))
    assert "aten::copy_" not in {event.name for event in profiler.events()}


def test_one_long_line_fills_the_gpu(state):
    x = torch.randn(2**21 + 5).round()
    assert_same(safe_ops.scatter_onehot(x, hard=True), F.one_hot(x.argmax(), len(x)).float())
    assert state.most_threads >= 2**18
