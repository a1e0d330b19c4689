"""A mask takes away stock's check of a tensor. A reader with no check of its own must keep it."""

import contextlib
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import safe_ops

from ..harness import STOCK_ERROR, assert_same
from ..readers import QUIET_READERS, READERS, Square, offloaded

STOCK = contextlib.nullcontext


def fused(*layers):
    return lambda h: safe_ops.fuse(nn.Sequential(*layers))(h)


def frozen(layer):
    return layer.eval().requires_grad_(False)


# Stock saves the outputs of these.
ACTIVATIONS = {
    "relu": (safe_ops.relu, STOCK),
    "relu_": (lambda h: safe_ops.relu(h, True), STOCK),
    "add_relu": (lambda h: safe_ops.add_relu(h, h), STOCK),
    "add_relu_wider": (lambda h: safe_ops.add_relu(h, h.double(), inplace=True), STOCK),
    "leaky_relu_": (lambda h: safe_ops.leaky_relu(h, 0.1, True), STOCK),
    "norm": (lambda h: safe_ops.SafeBatchNormAct1d(4)(h), STOCK),
    "fuse": (fused(nn.BatchNorm1d(4), nn.ReLU()), STOCK),
    "fuse_later": (lambda h: fused(nn.BatchNorm1d(4))(h).relu(), STOCK),
    "fuse_sum": (lambda h: (fused(nn.BatchNorm1d(4))(h) + h).relu_(), STOCK),
    "producer": (lambda h: safe_ops.masked_zero(h.tanh(), h > 1, inplace=True), STOCK),
    "patch": (F.relu, safe_ops.patch),
    "recompute": (safe_ops.relu, safe_ops.recompute),
    "dropped": (lambda h: h.sin().relu(), safe_ops.recompute),
}
# And the inputs of these.
SAVERS = {
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "threshold": lambda h: F.threshold(h, 0.1, 1),
    "max_pool": lambda h: F.max_pool2d(h.expand(2, 3, 4), 1)[0],
    "avg_pool": lambda h: F.avg_pool2d(h[None], 1)[0],
    "conv": lambda h: F.conv1d(h, torch.ones(3, 3, 1)),
    "fuse": fused(frozen(nn.BatchNorm1d(4)), nn.ReLU()),
}


def start():
    return torch.linspace(-1, 2, 12).view(3, 4).requires_grad_()


def gradient(activation, reader, writes):
    x = start()
    h = activation(x * 1)
    update = reader(h)
    (h.add_(update) if writes else h + update).square().sum().backward()
    return x.grad


def refused():
    return pytest.raises(RuntimeError, match=STOCK_ERROR)


@pytest.mark.parametrize("reader", READERS | QUIET_READERS)
def test_write_to_an_output_that_misleads_a_reader_is_refused(extension, reader):
    read = (READERS | QUIET_READERS)[reader]
    for name, (activation, context) in ACTIVATIONS.items():
        with context():
            if name != "producer":  # That op has itself overwritten what tanh saved.
                gradient(activation, read, writes=False)
            with refused():
                gradient(activation, read, writes=True)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("order", [1, -1])
def test_so_is_a_write_to_an_input_whichever_came_first(extension, reader, order):
    for saver in SAVERS.values():

        def both(h, saver=saver):
            return sum(part(h) for part in (saver, READERS[reader])[::order])

        wanted = gradient(torch.clone, both, writes=False)
        with safe_ops.patch(ops="all"):
            torch.testing.assert_close(gradient(torch.clone, both, writes=False), wanted)
            with refused():
                gradient(torch.clone, both, writes=True)


@pytest.mark.parametrize("name", [name for name in SAVERS if name != "fuse"])
def test_input_with_no_reader_since_it_was_made_is_cured(extension, name):
    if name == "max_pool" and safe_ops.active_backend("cpu") == "torch":
        pytest.skip("with no extension, pooling is stock's")

    def after_a_checkpoint(x):
        return checkpoint(torch.sin, x, use_reentrant=False) + 0

    wanted = gradient(after_a_checkpoint, SAVERS[name], writes=False)
    with safe_ops.patch(ops="all"):
        assert_same(gradient(after_a_checkpoint, SAVERS[name], writes=True), wanted)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shape", [(3, 4), (4,), (3, 1)])
def test_mask_or_index_that_a_checkpoint_reads_may_not_be_refilled(extension, order, shape):
    x, flags = start(), torch.ones(shape, dtype=torch.int64 if shape == (3, 1) else torch.bool)

    def ours():
        return (
            safe_ops.masked_zero(x, flags)
            if shape != (3, 1)
            else safe_ops.scatter_onehot(x, 1, flags)
        )

    parts = ours, lambda: checkpoint(lambda t: (t + flags).sin(), x, use_reentrant=False)
    loss = sum(part().sum() for part in parts[::order])
    flags.zero_()
    with refused():
        loss.backward()
    loss = ours().sum()  # The checkpoint above belongs to another graph.
    flags.zero_()
    loss.backward()


@pytest.mark.parametrize("reader", READERS)
def test_producer_keeps_its_check_if_a_reader_came_before_our_write(extension, reader):
    h = start().sigmoid()
    loss = READERS[reader](h).sum()
    safe_ops.scatter_onehot(h, inplace=True)
    with refused():
        loss.backward()


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
@pytest.mark.parametrize("context", [safe_ops.patch, safe_ops.protect])
def test_hook_on_the_node_itself_is_a_reader(extension, register, context):
    with context():
        h = F.relu(start())
        getattr(h.grad_fn, register)(lambda grads, *_: (grads[0] * h.detach(),))
        with refused():
            h.add_(1).sum().backward()


def test_reader_that_is_the_loss_and_a_block_that_is_still_open(extension):
    h = safe_ops.relu(torch.ones(3, requires_grad=True))
    with save_on_cpu():
        loss = F.mse_loss(h, torch.zeros(3))
        h += 1
        with pytest.raises(RuntimeError, match=r"saved-tensor hooks.*out of place.*protect\(\)"):
            loss.backward()


def test_reader_on_another_thread_or_between_two_writes(extension):
    def on_a_thread(h):
        outs = []
        thread = threading.Thread(target=lambda: outs.append(offloaded(h)))
        thread.start(), thread.join()
        return outs[0]

    for reader in (on_a_thread, lambda h: offloaded(h.add_(1))):
        with refused():
            gradient(safe_ops.relu, reader, writes=True)


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.options = {"shape": list(x.shape), "type": x.dtype, "rate": 0.5, "name": None}
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("between", [Saves.apply, lambda h: Square.apply(h, "nest"), torch.sin])
def test_readers_of_other_tensors_are_no_obstacle(extension, reader, between):
    def run(relu, add):
        def block(x):
            h = relu(x)
            return add(h, between(h * 2)) + 0

        x = start()
        first = "hook" if reader == "outside_the_ctx" else reader  # That one keeps one tensor.
        READERS[reader](block(READERS[first](x * 1) + 0)).sum().backward()
        return x.grad

    assert_same(run(safe_ops.relu, torch.Tensor.add_), run(F.relu, torch.add))


def test_tensor_that_python_holds_is_cured_where_backward_runs_no_python(extension):
    x = start()
    h = safe_ops.relu(x)
    h += x
    h.square().sum().backward()
    assert_same(x.grad, 2 * h.detach() * (1 + (x > 0)))


def test_hooks_of_a_logger_are_no_obstacle(extension):
    def run(add):
        torch.manual_seed(0)
        first, last, norms = nn.Linear(4, 4), nn.Linear(4, 4), []
        for parameter in (*first.parameters(), *last.parameters()):
            parameter.register_hook(lambda grad: norms.append(grad.norm()))
            parameter.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.sum()))
        last(add(F.relu(first(x := start())), x)).sum().backward()
        return torch.stack(norms)

    wanted = run(torch.add)
    with safe_ops.patch():
        assert_same(run(torch.Tensor.add_), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_residual_sum_stays_cured_inside_checkpoints(extension, reentrant):
    def run(add, wrap):
        x = h = start()
        for _ in range(3):
            h = wrap(lambda t: add(F.relu(t - 0.5), t), h)
        h.square().sum().backward()
        return x.grad

    wanted = run(torch.add, lambda f, t: f(t))
    with safe_ops.patch():
        got = run(torch.Tensor.add_, functools.partial(checkpoint, use_reentrant=reentrant))
    assert_same(got, wanted)


@pytest.mark.parametrize("op", [F.leaky_relu, F.relu6, fused(nn.BatchNorm1d(4), nn.LeakyReLU())])
def test_output_that_stock_does_not_save_is_not_watched(extension, op):
    def unrelated(h):
        return offloaded(h * 2)

    wanted = gradient(op, unrelated, writes=False)
    with safe_ops.patch(ops="all"):
        assert_same(gradient(op, unrelated, writes=True), wanted)
