"""Programs in which a fused norm could differ from stock's in more than its last digits."""

import contextlib
import functools
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import safe_ops
from safe_ops._memory.allocations import live_and_peak

from ..harness import DEVICE, STOCK_ERROR, EmptyMode, reseed
from .test_fuse import _on_the_device, pytestmark  # noqa: F401

rerun = functools.partial(checkpoint, use_reentrant=False)
NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "eval": lambda: nn.BatchNorm2d(4).eval(),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
each_activation = pytest.mark.parametrize("act", [nn.ReLU, nn.LeakyReLU, nn.SiLU])


def leaf(*shape):
    return torch.randn(shape or (2, 4, 5, 5), dtype=torch.float64, requires_grad=True)


def as_stock(program):
    """program(build) gives tensors. build() makes a model of layers, which is fused in one run."""
    results = []
    for fuse in (safe_ops.fuse, lambda model: model):
        reseed(0)
        results.append(program(lambda *layers, fuse=fuse: fuse(nn.Sequential(*layers).double())))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


def slope(out, x, **options):
    return grad(out, x, torch.randn(out.shape, dtype=out.dtype), **options)[0]


@each_norm
@pytest.mark.parametrize("act", [nn.Identity, nn.ReLU, nn.SiLU])
def test_one_image_of_unusual_strides_has_the_same_gradient_with_a_graph(norm, act):
    model, image = safe_ops.fuse(nn.Sequential(norm(), act())).double(), leaf(7, 5, 4)
    out, weights = model(image.permute(2, 0, 1)[None]), torch.randn(1, 4, 7, 5).double()
    with_graph = grad(out, image, weights, create_graph=True)
    torch.testing.assert_close(with_graph, grad(out, image, weights))


@each_norm
def test_second_derivative_at_the_norms_output_has_the_activations_curvature(norm):
    def program(build):
        y = build(norm())(leaf())
        return grad(slope(F.silu(y).square(), y, create_graph=True).sum(), y)

    as_stock(program)


@each_activation
@pytest.mark.parametrize("is_frozen", [False, True])
def test_eval_norm_does_not_find_its_slope_from_an_input_that_has_changed(act, is_frozen):
    def program(build):
        model, x = build(nn.BatchNorm2d(4), act()).eval().requires_grad_(not is_frozen), leaf()
        out = model(x)
        x.data.neg_()
        return slope(out, x)

    as_stock(program)


@each_activation
def test_gradient_of_the_bias_alone_does_not_depend_on_the_input(act):
    def program(build):
        model, x = build(nn.BatchNorm2d(4), act()), leaf().detach()
        model[0].weight.requires_grad_(False)
        out = model(x)
        x.data.neg_()
        return slope(out, model[0].bias)

    as_stock(program)


@each_activation
def test_checkpointed_frozen_block_may_add_onto_its_input(act):
    def program(build):
        block = build(nn.BatchNorm2d(4), act(), nn.Conv2d(4, 4, 1)).eval().requires_grad_(False)
        return slope(rerun(lambda t: (h := t * 2).add_(block(h)).tanh(), x := leaf()), x)

    as_stock(program)


@pytest.mark.parametrize("activation", ["relu", "hardswish"])
def test_compressed_input_does_not_flip_a_slope(activation):
    hooks = saved_tensors_hooks(
        lambda t: (t.dtype, t.bfloat16() if t.is_floating_point() else t), lambda p: p[1].to(p[0])
    )

    def gradient(op, context):
        reseed(0)
        x = torch.randn(8, 4, 15, 15, requires_grad=True)
        with context:
            out = op(x + 1)
        return slope(out, x)

    def stock(x):
        return getattr(F, activation)(F.batch_norm(x, None, None, training=True))

    def ours(x):
        return safe_ops.batch_norm_act(x, None, None, training=True, activation=activation)

    exact = gradient(stock, contextlib.nullcontext())
    errors = [(gradient(op, hooks) - exact).norm() for op in (ours, stock)]
    assert errors[0] < 3 * errors[1]


def test_shortcut_may_overwrite_its_gradient():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g.neg_())

    def program(build):
        y, shortcut = build(nn.BatchNorm2d(4))(x := leaf()), Reverse.apply(leaf())
        (F.relu(y) + shortcut).square().sum().backward()
        return x.grad

    as_stock(program)


def test_checkpoint_that_ends_in_a_norm_counts_its_batches():
    def program(build):
        block = build(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=None))
        for step in range(3):
            rerun(block, leaf() + step).sum().backward()
        return block.state_dict()

    as_stock(program)


@pytest.mark.parametrize("mark", [safe_ops.fuse, safe_ops.convert])
def test_patch_of_a_base_class_reaches_every_layer(mark):
    marked, x = mark(nn.BatchNorm2d(4)), torch.randn(2, 4, 5, 5)
    with mock.patch.object(nn.modules.batchnorm._BatchNorm, "forward", lambda _, x: x * 2):
        assert torch.equal(nn.BatchNorm2d(4)(x), x * 2) and torch.equal(marked(x), x * 2)


class Guided(EmptyMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        return out.clamp(min=0) if op is torch.ops.aten.threshold_backward.default else out


@pytest.mark.parametrize("call", [nn.Module.__call__, lambda m, x: F.relu(m[0](x)), rerun])
def test_dispatch_mode_sees_the_activation(call):
    def program(build):
        model, x = build(nn.BatchNorm2d(4), nn.ReLU()), leaf()
        with Guided():
            return slope(call(model, x), x)

    as_stock(program)


class Passive(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@each_activation
@pytest.mark.parametrize("mode", [Passive, EmptyMode, lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("where", ["forward", "backward", "function"])
def test_checkpoint_saves_the_same_whichever_run_is_under_a_mode(act, mode, where):
    def at(place):
        return mode() if where == place else contextlib.nullcontext()

    def program(build):
        model, x = build(nn.BatchNorm2d(4), act()), leaf()

        def function(t):
            with at("function"):
                return model(t).square()

        with at("forward"):
            out = rerun(function, x * 1)
        with at("backward"):
            out.sum().backward()
        return x.grad

    as_stock(program)


def test_hook_on_a_pair_may_go_before_the_checkpoints_second_run():
    def program(build):
        model, x = build(nn.BatchNorm2d(4), nn.ReLU()), leaf()
        with model[1].register_forward_hook(lambda *_: None):
            out = rerun(model, x)
        return slope(out, x)

    as_stock(program)


@pytest.mark.parametrize("outer", [safe_ops.recompute, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("between", [lambda y: y.flatten(2), lambda y: y, lambda y: y + 1])
def test_checkpoint_that_starts_with_the_activation(outer, between):
    def program(build):
        with outer():
            out = rerun(
                lambda t: F.relu(t).square(), between(build(nn.BatchNorm2d(4))(x := leaf()))
            )
        return slope(out, x)

    as_stock(program)


@pytest.mark.parametrize("guard", [contextlib.nullcontext, safe_ops.protect])
def test_selective_checkpoint_keeps_the_mask_and_allows_a_later_call(guard):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def program(build):
        norm, x = build(nn.BatchNorm2d(4)), leaf()
        add = torch.Tensor.add_ if "_safe_ops_fused" in vars(norm[0]) else torch.add
        with guard():
            out = norm(rerun(lambda t: add(F.relu(norm(t)), t), x, context_fn=policy))
        return slope(out, x)

    as_stock(program)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_instance_norms_output_is_the_one_that_is_watched(layout):
    model, x = safe_ops.fuse(nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU())), leaf()
    h = model(x.contiguous(memory_format=layout))
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        h.add_(rerun(torch.sin, input=h)).sum().backward()


@pytest.mark.parametrize("order", [1, 2])
def test_instance_norms_weight_may_be_set_for_each_style(order):
    def program(build):
        model, x, loss = build(nn.InstanceNorm2d(4, affine=True)), leaf(), 0
        for style in torch.randn(2, 4):
            with torch.no_grad():
                model[0].weight.copy_(style)
            loss = loss + model(x).sin().sum()
        if order == 2:
            loss = grad(loss, x, create_graph=True)[0].square().sum()
        return grad(loss, [x, *model.parameters()])

    as_stock(program)


def test_smooth_activation_needs_nothing_of_a_norm_whose_backward_has_run():
    def program(build):
        (y := build(nn.GroupNorm(2, 4))(leaf())).sum().backward()
        return slope(F.silu(y), y)

    as_stock(program)


def test_failed_double_backward_frees_its_graph():
    def fail(_):
        raise MemoryError

    h = (x := leaf()) * 2
    memory = StorageWeakRef(h.untyped_storage())
    y, shortcut = safe_ops.fuse(nn.BatchNorm2d(4).double())(h), x * 3
    shortcut.register_hook(fail)
    with pytest.raises(MemoryError):
        grad((F.relu(y) + shortcut).square().sum(), x, create_graph=True)
    del h, y, shortcut
    leaf().sum().backward()  # The engine keeps a failed backward's queue until the next.
    gc.collect()
    assert memory.expired()


def test_many_activations_of_one_norm_do_not_pile_up_their_gradients():
    norm, x = safe_ops.fuse(nn.BatchNorm2d(8)), torch.randn(8, 8, 32, 32, requires_grad=True)
    y = norm(x)
    loss = sum(F.relu(y).mean(1).square().mean() for _ in range(30))
    assert live_and_peak(loss.backward, DEVICE)[1] < 5 * x.nbytes
