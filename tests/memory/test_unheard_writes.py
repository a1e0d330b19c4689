"""recompute() is right or raises after a write that no op makes, on every torch and device."""

import contextlib
import ctypes

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops._saved import native

from ..harness import HEARS_EVERY_POINTER, STOCK_ERROR, assert_same, needs_native_engine, reseed
from ..saved.extension import Triple, triple_

pytestmark = needs_native_engine
RESULTS = {
    "pointwise": lambda a: a * 2,
    "in place": lambda a: (a * 2).add_(1),
    "cast": lambda a: a.half().float(),
    "ours": lambda a: safe_ops.relu(a * 2, inplace=True),
}
each_result = pytest.mark.parametrize("make", RESULTS.values(), ids=RESULTS)


def gradient(context, between):
    reseed(0)
    x, first, last = (torch.randn(64, 64, requires_grad=True) for _ in range(3))
    with context():
        a = x @ first
        loss = a.sin().sum() + (between(a) @ last).sum()
    return torch.autograd.grad(loss, last)


@each_result
@pytest.mark.parametrize("after", [lambda h: h, lambda h: h + 1])
def test_write_with_mark_dirty_is_right(make, after):
    def between(a):
        return after(Triple.apply(make(a)))

    assert_same(gradient(safe_ops.recompute, between), gradient(contextlib.nullcontext, between))


@each_result
@pytest.mark.parametrize("after", [lambda h: h, lambda h: h + 1])
def test_any_other_write_is_right_or_raises(make, after):
    def between(a):
        return after(triple_(make(a)))

    wanted = gradient(contextlib.nullcontext, between)
    outcome = pytest.raises(RuntimeError, match=STOCK_ERROR)
    with contextlib.nullcontext() if HEARS_EVERY_POINTER else outcome:
        assert_same(gradient(safe_ops.recompute, between), wanted)


@pytest.fixture
def as_on_a_gpu():
    with safe_ops.recompute():
        native.load()._extension.treat_cpu_as_gpu(True)
    yield
    native.load()._extension.treat_cpu_as_gpu(False)


def forward_of_many_norms():
    reseed(0)
    layers = [(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(12)]
    model = nn.Sequential(*sum(layers, ()), nn.Linear(64, 1))
    return model, lambda: model(torch.ones(32, 64).cumsum(0).sin()).sum()


@pytest.mark.skipif(not HEARS_EVERY_POINTER, reason="there each dropped tensor is checked instead")
def test_gpu_checks_all_weights_with_one_assertion(as_on_a_gpu):
    model, forward = forward_of_many_norms()
    wanted = torch.autograd.grad(forward(), [model[-1].weight, model[6].weight])
    loss = safe_ops.recompute(forward)()
    assertions = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_assert_async.msg", lambda ok, _: assertions.append(bool(ok)), "CPU")
        model[4].bias.data.add_(1)  # This write is heard, so the old values are the ones to check.
        got = torch.autograd.grad(loss, model[-1].weight, retain_graph=True)
        assert_same(got + torch.autograd.grad(loss, model[6].weight), wanted)
    assert assertions == [True, True]  # One for each backward.


@pytest.mark.parametrize("place", [1, 16, 34])
def test_gpus_check_finds_a_weight_that_was_written_through_an_old_pointer(as_on_a_gpu, place):
    model, forward = forward_of_many_norms()
    address = torch._C._data_address(model[place].bias)
    loss = safe_ops.recompute(forward)()
    ctypes.memset(address, 63, 4)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        loss.backward()
