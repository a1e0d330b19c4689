import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import safe_ops
from safe_ops._fusion.calls import hear_activations
from safe_ops._guard.explain import history, node_lines, writers
from safe_ops._kernels import backends, norms

from .harness import BACKENDS, CAN_BUILD, DEVICE, HAS_NATIVE_ENGINE, reseed, use_backend

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
# Many tests compare bits, and cuDNN's fastest gradients differ from one run to the next.
torch.backends.cudnn.deterministic = True
# Idle OpenMP threads spin by default, and starve the processes that share their cores. The workers,
# and the processes that tests start, inherit this setting.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests switch backends thousands of times, and one check of each is enough.
backends.check = functools.cache(backends.check)
norms.check = functools.cache(norms.check)


@pytest.fixture(autouse=True, scope="session")
def _quick_garbage_collection():
    """Spare each collection the walk over all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()  # Triton reports whatever is left at exit as a leak.


@pytest.fixture(autouse=True, scope="session")
def _kernels_of_fuse():
    """An op's first kernel stays, and a test of the torch backend would install Python's."""
    if CAN_BUILD and BACKENDS[0] not in ("torch", "triton"):
        use_backend("cpp")
        backends.extension()
        hear_activations()


@pytest.fixture(autouse=True)
def _clean_start():
    """The backend is forced, so that a build that fails cannot fall back unnoticed."""
    use_backend(BACKENDS[0])
    reseed(0)
    # diagnose() dates these by its engine's clock, and only tests change engines in one process.
    for log in (history.backwards, node_lines._entries, writers._writes):
        log.clear()
    yield
    safe_ops.reset()
    # If this stayed set, torch.compile would run eagerly in every later test.
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.fixture(
    params=[pytest.param(b, marks=[pytest.mark.triton] * (b == "triton")) for b in BACKENDS]
)
def backend(request, _clean_start):
    """Every backend of the device under test, which is also the default device.

    One that cannot run is a failure. ``-m "not triton"`` is the way to do without Triton.
    """
    use_backend(request.param)
    assert safe_ops.active_backend(DEVICE) == request.param.replace("nvrtc", "cuda")
    if DEVICE == "cpu":
        yield request.param
    else:
        with torch.device(DEVICE):
            yield request.param


@pytest.fixture(params=["cpp", "torch"])
def extension(request, _clean_start):
    """The CPU, with and without the extension. It says whether the guards have theirs."""
    if request.param == "cpp" and not CAN_BUILD:
        pytest.skip("the extension does not build here")
    use_backend(request.param)
    return request.param == "cpp" and HAS_NATIVE_ENGINE


@pytest.fixture
def no_collector():
    """Only reference counts free an object, so one in a cycle stays."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
