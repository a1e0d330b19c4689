"""An activation that receives a fused norm's output, where no container joins the two."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._memory.allocations import live_and_peak

from ..harness import STOCK_ERROR, forked
from .test_fuse import _on_the_device, pytestmark  # noqa: F401

PIECEWISE = [torch.Tensor.relu, torch.relu_, F.relu6, F.leaky_relu, F.leaky_relu_]
PIECEWISE += [F.hardtanh_, lambda y: F.threshold(y, 0.5, 2.0)]
SMOOTH = [F.silu, F.hardswish, lambda y: F.silu(y, True), lambda y: F.hardswish(y, True)]
SMOOTH += [F.gelu, lambda y: F.mish(y, True)]
each_activation = pytest.mark.parametrize("act", PIECEWISE + SMOOTH)


def compare(program, training=True, layout=torch.contiguous_format):
    """program(norm, x) gives tensors, which must be the same for a fused norm as for stock's."""
    stock = nn.BatchNorm2d(9).double().train(training)
    nn.init.normal_(stock.weight), nn.init.normal_(stock.bias)
    x = (3 * torch.randn(3, 9, 5, 7, dtype=torch.float64)).contiguous(memory_format=layout)
    norms = safe_ops.fuse(copy.deepcopy(stock)), stock
    results = [(program(n, x.clone().requires_grad_()), n.state_dict()) for n in norms]
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


def loss_of(out):
    return (out * torch.linspace(-1, 2, out.numel(), dtype=out.dtype).view(out.shape)).sin().sum()


def gradients(out, norm, x, **options):
    return torch.autograd.grad(loss_of(out), [x, *norm.parameters()], **options)


@each_activation
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_of_two_orders_with_a_second_user(act, training, layout):
    def program(norm, x):
        out = (y := norm(x)) * 2 + F.silu(y * 1) + act(y)
        once = gradients(out, norm, x, retain_graph=True)
        twice = gradients(
            sum(g.square().sum() for g in gradients(out, norm, x, create_graph=True)), norm, x
        )
        return out, once, twice

    compare(program, training, layout)


@pytest.mark.parametrize("act", PIECEWISE)
def test_saves_a_bit_for_each_element_at_most(act):
    norm, x = safe_ops.fuse(nn.BatchNorm2d(8)), torch.randn(8, 8, 32, 32, requires_grad=True)
    for _ in range(2):
        kept = live_and_peak(lambda: act(norm(x)).sum())[0]
    if x.is_cuda:  # There the allocator has a count of its own.
        before, _ = torch.cuda.memory_allocated(), act(norm(x)).sum()
        kept = torch.cuda.memory_allocated() - before
    assert kept < x.nbytes / 20


@pytest.mark.parametrize("act", [F.relu, F.silu])
@pytest.mark.parametrize(
    "way", ["hook", "retain_grad", "grad", "inputs", "prehook", "posthook", "own hook", "batched"]
)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_gradient_of_the_norms_output_is_seen(act, way, checkpoints):
    def program(norm, x):
        def forward(x):
            return (y := norm(x)), act(y)

        seen = []
        y, out = checkpoint(forward, x, use_reentrant=False) if checkpoints else forward(x)
        if way == "grad":
            return torch.autograd.grad(loss_of(out), [y, x])
        if way == "batched":
            grads = torch.stack([out.detach(), -out.detach().sin()])
            return torch.autograd.grad(out, [x], grads, is_grads_batched=True)
        {
            "hook": lambda: y.register_hook(lambda grad: seen.append(grad) or grad * 2),
            "retain_grad": y.retain_grad,
            "prehook": lambda: y.grad_fn.register_prehook(lambda grads: seen.append(grads[0])),
            "posthook": lambda: y.grad_fn.register_hook(lambda _, grads: seen.append(grads[0])),
            "own hook": lambda: out.grad_fn.register_hook(lambda g, _: (g[0].clamp_min(0),)),
            "inputs": lambda: None,
        }[way]()
        loss_of(out).backward(inputs=[y, x] if way == "inputs" else None)
        return seen, x.grad, y.grad if y.retains_grad else 0

    compare(program)


@each_activation
@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.data[:, 2].zero_(),
        lambda y: y.data.neg_(),
        lambda y: y.data.copy_(y.data.flip(-1)),
        lambda y: setattr(y, "data", y.data.roll(1, 1)),
        lambda y: setattr(y, "data", y.data.float()),
        lambda y: y.detach().add_(1),
        lambda y: y.add_(1),
    ],
)
def test_write_between_the_two_counts_as_in_stock(act, write):
    def program(norm, x):
        write(y := norm(x))
        return gradients(act(y), norm, x)

    compare(program)


@each_activation
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, safe_ops.protect, safe_ops.recompute, safe_ops.diagnose]
)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_under_guards_and_checkpoints(act, context, reentrant):
    def program(norm, x):
        def forward(x):
            return act(norm(x)).sin()

        with context():
            out = (
                forward(x) if reentrant is None else checkpoint(forward, x, use_reentrant=reentrant)
            )
            loss_of(out).backward()
        return x.grad, norm.weight.grad

    compare(program)


def test_layer_that_feeds_both_kinds_repeats_its_choice_in_a_checkpoint():
    def program(norm, x):
        out = x
        for act in (F.silu, F.relu, F.silu):
            out = out + checkpoint(lambda t, a=act: a(norm(t)), out, use_reentrant=False)
        return gradients(out, norm, x)

    compare(program)


def test_backward_that_failed_leaves_nothing_for_the_next():
    def program(norm, x):
        between = (y := norm(x)) * 1
        out = F.relu(y) + between
        handle = between.register_hook(lambda grad: grad[:1])
        with pytest.raises(RuntimeError, match="changed the size"):
            gradients(out, norm, x, retain_graph=True)
        handle.remove()
        return gradients(out, norm, x)

    compare(program)


def test_patch_still_hands_a_producer_after_the_norm_its_copy():
    def program(norm, x):
        with safe_ops.patch():
            return gradients(norm(x).tanh().relu_(), norm, x)

    compare(program)


def test_stocks_errors_remain():
    norm, x = safe_ops.fuse(nn.BatchNorm1d(4)), torch.randn(3, 4, requires_grad=True) * 1
    loss = F.relu(norm(x)).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        loss.backward()
    (loss := F.relu(norm(x.detach())).sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hook_on_the_norm_does_not_bring_the_error_back(register):
    model = safe_ops.fuse(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    x = torch.randn(6, 4, requires_grad=True)
    wanted = gradients(model(x) + x, model, x)
    getattr(model[0], register)(lambda *_: None)
    torch.testing.assert_close(gradients(model(x).add_(x), model, x), wanted)


@pytest.mark.slow
def test_deep_graph_is_freed():
    code = """
        import torch, safe_ops
        norm, x = safe_ops.fuse(torch.nn.BatchNorm1d(2)), torch.randn(4, 2)
        for activation in (torch.relu, torch.relu_):
            for _ in range(50_000):
                x = activation(norm(x))
        print(x.grad_fn.name())
        del x
    """
    assert forked(code=code).stdout == "SafeMaskBackward\n"


@pytest.mark.slow
@pytest.mark.parametrize("act", [F.relu, F.silu])
def test_compiled_autograd(act):
    def program(norm, x):
        loss = loss_of(act(norm(x)))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        return x.grad, norm.weight.grad

    compare(program)
