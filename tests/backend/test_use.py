"""The backend beside the rest of PyTorch and of this package."""

import contextlib
import copy
import functools
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops

from ..harness import CAN_BUILD, assert_same, python, use_backend
from .harness import Net, assert_as_eager, backward, compiled, fused_count, node_names, penalty
from .test_rewrites import conv

pytestmark = pytest.mark.skipif(not CAN_BUILD, reason="the extension does not build here")


def network():
    layers = conv(), nn.BatchNorm2d(8), nn.ReLU(True), conv(), nn.GroupNorm(2, 8), nn.SiLU()
    return nn.Sequential(*layers, nn.Dropout(), conv(), nn.ReLU6(True), conv())


def test_output_may_be_overwritten_after_the_graph():
    model, x = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), torch.randn(4, 8, 6, 6).requires_grad_()
    (wanted,) = torch.autograd.grad((model(x) * x.detach()).sum(), x)
    (got,) = torch.autograd.grad(compiled(model)(x).mul_(x.detach()).sum(), x)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("block", [safe_ops.protect, safe_ops.recompute, safe_ops.patch])
def test_block_changes_no_bit(block):
    def gradients(context):
        torch.manual_seed(0)
        model = compiled(network())
        for _ in range(2):
            with context():
                out = model(torch.randn(4, 8, 16, 16))
        assert fused_count(node_names(out)) == 2
        return torch.autograd.grad(out.square().sum(), list(model.parameters()))

    assert_same(gradients(block), gradients(contextlib.nullcontext))


def test_protect_cures_a_step_between_the_forward_and_the_backward():
    model, x = compiled(network().eval()), torch.randn(4, 8, 6, 6, requires_grad=True)
    wanted = torch.autograd.grad(model(x).sum(), x)
    with safe_ops.protect(parameters="allow"):
        loss = model(x).sum()
        for parameter in model.parameters():
            parameter.detach().mul_(2)
        assert_same(torch.autograd.grad(loss, x), wanted)


@pytest.mark.parametrize("mark", [safe_ops.fuse, safe_ops.convert])
def test_model_that_is_marked(mark):
    names = assert_as_eager(network(), wrap=lambda model: compiled(mark(model)))
    assert fused_count(names) == 2 and "CloneBackward" not in names


def test_dynamic_shapes_need_one_trace():
    model = compiled(stock := network().eval(), dynamic=True)
    model(torch.randn(4, 8, 17, 19))
    with torch.compiler.set_stance("fail_on_recompile"):
        out = model(x := torch.randn(5, 8, 21, 33))
    assert fused_count(node_names(out)) == 2
    torch.testing.assert_close(out, stock(x), atol=1e-4, rtol=1e-4)


def test_graph_break():
    def body(m, x):
        x = m.first(x * 2)
        torch._dynamo.graph_break()
        return m.second(x)

    assert fused_count(assert_as_eager(Net(body, first=network(), second=network()))) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside_or_outside(reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    assert_as_eager(Net(lambda m, x: run(m.block, x), block=network()))
    model = Net(lambda m, x: run(m.block, x), block=network())
    assert_as_eager(model, wrap=lambda m: functools.partial(run, compiled(m.block)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def test_function_keeps_its_second_derivative():
    assert_as_eager(Net(lambda m, x: Cube.apply(m.net(x).sin()), net=network()), step=penalty)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    model, x = network().eval(), torch.randn(2, 8, 6, 6)
    with mode():
        torch.testing.assert_close(compiled(model)(x), model(x), atol=1e-5, rtol=1e-5)


def test_autocast_keeps_eagers_types():
    model, x = network().eval(), torch.randn(4, 8, 12, 12)
    with torch.autocast("cpu"):
        got, wanted = compiled(model)(x), model(x)
    assert fused_count(node_names(got)) == 2
    torch.testing.assert_close(got, wanted, atol=0.05, rtol=0.05)


def test_with_no_extension_the_graph_runs_as_it_is():
    use_backend("torch")
    assert fused_count(assert_as_eager(network(), step=backward)) == 0


def test_log_says_what_was_fused_and_why_the_rest_was_not(caplog):
    tracking = nn.InstanceNorm2d(8, track_running_stats=True)
    model = nn.Sequential(nn.BatchNorm2d(8), tracking, nn.AdaptiveAvgPool2d(1), nn.GroupNorm(2, 8))
    with caplog.at_level(logging.INFO, "safe_ops"):
        assert_as_eager(model)
    assert "Fused 2 of the graph's 3 norms" in caplog.text
    assert "is not fused, because it is an instance norm with running statistics" in caplog.text
    assert caplog.text.count("runs stock's ops for an input of shape [4, 8, 1, 1]") == 1


def test_model_with_no_norm_is_sent_to_the_default_compiler():
    with pytest.warns(UserWarning, match="default backend"):
        compiled(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))(torch.ones(4))

    def body(m, x):
        x = F.relu(m.first(x))
        torch._dynamo.graph_break()
        return m.second(x)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "safe_ops")
        compiled(Net(body, first=conv(), second=network()))(torch.ones(2, 8, 6, 6))


@pytest.mark.slow
def test_needs_no_import_and_imports_nothing_of_dynamos_early(tmp_path):
    code = """
        import sys, torch
        model = torch.compile(torch.nn.BatchNorm1d(4), backend="safe_ops")
        print(model(torch.randn(8, 4)).grad_fn.name())
    """
    assert python(code=code, cwd=tmp_path).stdout == "SafeBatchNormActBackward\n"
    code = "import sys, safe_ops; print('torch._dynamo' in sys.modules)"
    assert python(code=code).stdout == "False\n"


def test_copy_of_a_compiled_model_trains_its_own_weights():
    model = compiled(network())
    model(x := torch.randn(4, 8, 6, 6))
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())
