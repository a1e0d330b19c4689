import pytest
import torch

from safe_ops._kernels.backends import backend_for

from ..harness import BACKENDS, DEVICE
from .contract import Contract, NormContract


class TestBackend(Contract):
    @pytest.fixture
    def kernels(self, backend):
        return backend_for(torch.device(DEVICE)).kernels


@pytest.mark.skipif(BACKENDS[0] in ("torch", "triton"), reason="only native backends fuse norms")
class TestNorms(NormContract):
    @pytest.fixture
    def kernels(self):
        with torch.device(DEVICE):
            yield backend_for(torch.device(DEVICE)).kernels
