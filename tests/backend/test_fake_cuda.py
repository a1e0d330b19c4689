"""The rewrites under CUDA's autocast, on fake tensors, which need no GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from safe_ops._backend import nodes
from safe_ops._backend.rewrites import REWRITES

pytestmark = [
    pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA kernels"),
    pytest.mark.skipif(
        torch.__version__ < "2.11" and not torch.cuda.is_available(),
        reason="its fake convolution asks the driver",
    ),
]
LAST = torch.channels_last


class Recorder(fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


@contextlib.contextmanager
def cudas_autocast():
    """torch.autocast switches itself off where it sees no GPU."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True), torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False), torch.set_autocast_dtype("cuda", dtype)
        torch.clear_autocast_cache()


def plan_for(tail, layout=LAST, norm=lambda h, w: F.group_norm(h, 2, w, w)):
    """It checks that the rewritten graph's output has the type and the strides that it had."""

    def program(x, kernel, w, scale):
        return tail(F.silu(norm(F.conv2d(x, kernel, w), scale)), kernel)

    module = fx.symbolic_trace(program)
    with cudas_autocast():
        x = torch.empty((2, 8, 9, 9), device="cuda", memory_format=LAST)
        kernel = torch.empty((8, 8, 3, 3), device="cuda", memory_format=layout)
        inputs = x, kernel, torch.empty(8, device="cuda"), torch.empty(8, device="cuda")
        wanted = Recorder(module).run(*inputs)
        for rewrite in REWRITES:
            rewrite(module.graph)
        got = fx.Interpreter(module).run(*inputs)
    assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
    (node,) = filter(nodes.plan_of, module.graph.nodes)
    assert node.kwargs["addends"] and nodes.plan_of(node).activation.formula == "silu"
    return nodes.plan_of(node)


@pytest.mark.parametrize("dropout", [lambda h: h, lambda h: F.dropout(h, 0.1, False)])
def test_group_norm_before_a_convolution_keeps_its_type_and_layout(dropout):
    plan = plan_for(lambda h, kernel: F.conv2d(dropout(h), kernel))
    assert (plan.dtype, plan.keeps_layout) == (torch.bfloat16, True)


def test_layout_is_stocks_where_the_weight_does_not_decide_the_next():
    plan = plan_for(F.conv2d, torch.contiguous_format)
    assert (plan.dtype, plan.keeps_layout) == (torch.bfloat16, False)


@pytest.mark.parametrize(
    "tail",
    [
        lambda h, kernel: h,
        lambda h, kernel: F.conv2d(F.dropout(h, 0.1), kernel),
        lambda h, kernel: F.conv2d(h, kernel).sum() + h,
        lambda h, kernel: F.conv2d(h, h),
    ],
)
def test_any_other_user_gets_stocks_float32(tail):
    plan = plan_for(tail)
    assert (plan.dtype, plan.keeps_layout) == (torch.float32, False)


def test_frozen_norm_before_a_convolution_stays_narrow():
    def frozen(h, w):
        scale, shift = w.view(1, -1, 1, 1), w.view(-1, 1, 1)
        return h * scale + shift

    assert plan_for(F.conv2d, norm=frozen).dtype == torch.bfloat16
    assert plan_for(lambda h, _: h, norm=frozen).dtype == torch.float32
