"""The C++ node is only a shortcut through the routes."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from safe_ops._kernels import backends
from safe_ops._ops import constants
from safe_ops._ops.attempts import try_node
from safe_ops._ops.routing import Route, route_activation

from ..harness import DTYPES, needs_extension, values

INPUTS = {
    "plain": lambda x: x,
    "parameter": torch.nn.Parameter,
    "integer": lambda x: x.long(),
    "half": lambda x: x.half(),
    "complex": lambda x: x * 1j,
    "negated": lambda x: (x * 1j).conj().imag,
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "subclass": lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
    "dual": lambda x: forward_ad.make_dual(x, x),
}


@pytest.mark.parametrize("name", INPUTS)
@needs_extension
def test_node_takes_only_what_is_routed_to_it(name):
    backends.extension()
    taken = 0
    for context in (contextlib.nullcontext, torch.no_grad, FakeTensorMode):
        for slope in (0.1, 3, 1e5, 1e300, float("nan"), torch.tensor(0.1)):
            with forward_ad.dual_level():
                x = INPUTS[name](torch.randn(3, requires_grad=True))
                with context():
                    if try_node("leaky_relu", x, False, None, slope) is not None:
                        taken += 1
                        way = route_activation("leaky_relu", x, slope)
                        assert way in (Route.EAGER, Route.UNRECORDED)
    assert bool(taken) == (name in ("plain", "parameter", "half"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants_round_as_a_tensor_does(dtype):
    numbers = values(2000, dtype=torch.float64) * 10.0 ** torch.randint(-45, 40, (2000,)).double()
    numbers = numbers[~numbers.isnan()]
    wanted = (numbers if dtype == torch.float64 else numbers.float().to(dtype)).tolist()
    assert [constants.rounded(number, dtype) for number in numbers.tolist()] == wanted


@needs_extension
def test_infinite_bound_takes_the_node():
    backends.extension()
    out = try_node("hardtanh", torch.tensor([-1.0, torch.inf]), False, None, 0.0, torch.inf)
    assert out.tolist() == [0, torch.inf]
