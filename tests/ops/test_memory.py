import gc
import os
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import safe_ops

from ..harness import DEVICE, saved_bytes
from ..table import each_op


def allocated_by(function):
    """The bytes that are still allocated when function returns, and its result."""
    if DEVICE == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = function()
        return torch.cuda.memory_stats()["requested_bytes.all.current"] - before, result
    interprets = safe_ops.active_backend("cpu") == "triton"  # Its interpreter leaves cycles.
    gc.collect(2 if interprets else 0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function()
        gc.collect(2 if interprets else 0)
    events = profiler.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]"), result


@each_op()
@pytest.mark.parametrize("shape", [(64, 512), (2048, 6)])
def test_keeps_a_bit_per_element_and_no_input_or_output(backend, op, shape):
    x = torch.randn(shape, requires_grad=True)
    operands = op.operands(x)
    kept, loss = allocated_by(lambda: op(x.clone(), *operands).sum())
    assert 0 < kept <= x.numel() / 8 + 1024
    assert loss.requires_grad


def test_scatter_keeps_a_narrow_index(backend):
    x = torch.randn(50, 300, requires_grad=True)
    assert saved_bytes(lambda: safe_ops.scatter_onehot(x))[1] == 2 * 50
    assert saved_bytes(lambda: safe_ops.scatter_onehot(x, 0))[1] == 300
    assert saved_bytes(lambda: safe_ops.scatter_onehot(x, hard=True))[1] == 0


def test_no_mask_is_made_with_no_gradient_to_record(backend):
    x = torch.randn(4096)
    kept, out = allocated_by(lambda: safe_ops.relu(x))
    assert kept == out.nbytes


@each_op()
def test_graph_has_no_reference_cycle(extension, no_collector, op):
    x = torch.randn(4, 9, requires_grad=True)
    y = op(x.tanh(), *op.operands(x), inplace=True)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    watched = weakref.ref(x)
    del x, y, slope
    assert watched() is None


@pytest.mark.skipif(not os.environ.get("SAFE_OPS_TEST_HUGE"), reason="opt-in: needs 16 GB")
def test_past_two_to_the_31_elements(backend):
    count = 2**31 + 1001
    ends = torch.tensor([0, 2**31 - 1, 2**31, count - 1])
    source = torch.full((count,), -1.0, dtype=torch.bfloat16)
    source[ends] = 2
    source.requires_grad_()
    out = safe_ops.relu(source)
    assert out[ends].tolist() == [2] * 4
    (grad,) = torch.autograd.grad(out, source, out.detach().add_(1))
    del out
    assert grad[ends].tolist() == [3] * 4
    assert sum(part.count_nonzero() for part in grad.split(2**28)) == 4
    grad[count - 2] = 5
    safe_ops.scatter_onehot(grad, inplace=True)
    assert grad[count - 2] == 1
