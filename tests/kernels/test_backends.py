import pytest
import torch

from safe_ops._kernels.backends import backend_for

from ..harness import DEVICE
from .contract import Contract


class TestBackend(Contract):
    @pytest.fixture
    def kernels(self, backend):
        return backend_for(torch.device(DEVICE)).kernels
