import pytest
import torch

from safe_ops._kernels.backends import backend_for

from ..harness import BACKENDS, DEVICE
from .contract import Contract, NormContract, PoolContract


class TestBackend(Contract):
    @pytest.fixture
    def kernels(self, backend):
        return backend_for(torch.device(DEVICE)).kernels


@pytest.mark.skipif(BACKENDS[0] in ("torch", "triton"), reason="only native backends have these")
class TestNativeBackend(PoolContract, NormContract):
    @pytest.fixture
    def kernels(self):
        with torch.device(DEVICE):
            yield backend_for(torch.device(DEVICE)).kernels
