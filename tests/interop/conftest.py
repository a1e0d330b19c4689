import copy

import pytest
import torch

import safe_ops

from .networks import Network


@pytest.fixture(params=["modules", "patch", "patch_all", "convert"])
def way(request):
    return request.param


@pytest.fixture
def pair(way, extension):
    """Gives a stock network's results, and then the same network in our hands."""

    def make(function, overwrite=True):
        torch.compiler.reset()
        torch.manual_seed(0)
        stock = Network()
        ours = copy.deepcopy(stock)
        torch.manual_seed(1)
        wanted = function(stock)
        ours.overwrite = overwrite
        if way == "modules":
            ours.relu, ours.leaky = safe_ops.SafeReLU(True), safe_ops.SafeLeakyReLU(0.2)
        elif way == "convert":
            safe_ops.convert(ours)
        else:
            safe_ops.patch(ops="all") if way == "patch_all" else safe_ops.patch()
        torch.manual_seed(1)
        return function(ours), wanted

    return make
