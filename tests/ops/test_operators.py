"""The registered operators, called directly."""

import pytest
import torch

import safe_ops
from safe_ops._kernels import native

from ..harness import needs_extension

ops = torch.ops.safe_ops


def _calls(x):
    _, mask, order = ops.activate(x, None, "relu", 0.0, 0.0)
    index = ops.argmax(x, 1, 2)
    return [
        (ops.activate, (x, None, "relu", 0.0, 0.0)),
        (ops.activate, (x, x[0] > 0, "masked_fill", 0.0, 0.0)),
        (ops.activate_, (x.clone(), x[0], "add_relu", 0.0, 0.0)),
        (ops.apply_mask, (x.contiguous(), mask, order, "leak", 0.5)),
        (ops.argmax, (x, 1, 2)),
        (ops.put, (x, index, 1, 1.0, False)),
        (ops.put_, (x.clone(), index, 1, 1.0, True)),
    ]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_opcheck(backend, layout):
    for op, arguments in _calls(torch.randn(2, 3, 4, 6).contiguous(memory_format=layout)):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_short_mask_or_bad_order_is_refused(backend):
    x = torch.randn(2, 50)
    _, mask, order = ops.activate(x, None, "relu", 0.0, 0.0)
    with pytest.raises(RuntimeError, match="mask must hold 13 elements"):
        ops.apply_mask(x, mask[:-1], order, "select", 0.0)
    with pytest.raises(RuntimeError, match="no order of 2 dimensions"):
        ops.apply_mask(x, mask, order * 0, "select", 0.0)


@needs_extension
def test_extension_checks_sizes_itself():
    kernels, x = native.load_cpu(), torch.randn(100, device="cpu")
    short = torch.zeros(12, dtype=torch.uint8, device="cpu")
    with pytest.raises(RuntimeError, match="mask must hold 13 elements"):
        kernels.map("select", 0.0, 0.0, x, None, 1, x, short)
    with pytest.raises(RuntimeError, match="output must hold 100 elements"):
        kernels.map("relu", 0.0, 0.0, x, None, 1, x[1:], None)


def test_profiler_names_the_ops(backend):
    x = torch.randn(9, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        safe_ops.relu(x).sum().backward()
    assert {"safe_ops::activate", "safe_ops::apply_mask"} <= {e.name for e in profiler.events()}
