"""The losses that are not spelt as a 2d cross_entropy, inside recompute()."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations

import safe_ops
from safe_ops._memory.allocations import live_and_peak

from ..harness import DEVICE, DTYPES, STOCK_ERROR, assert_equal, assert_same, needs_native_engine
from . import peak_programs
from .test_loss import _on_the_device  # noqa: F401

pytestmark = needs_native_engine

SHAPE = (3, 43, 8501) if DEVICE == "cpu" else (3, 343, 17001)


def teacher(logits):
    with torch.no_grad():
        return logits().flip(-1).log_softmax(-1)


def picked(x, ids):
    return x.gather(-1, ids[..., None])[..., 0]


def kl(s, t, reduction="mean", log_target=True):
    return torch.kl_div(s, t, ["none", "mean", "sum"].index(reduction), log_target=log_target)


def with_entropy(logits, _):
    student = logits().log_softmax(-1)
    return kl(teacher(logits), student, "sum") + student.cos().sum()


def both_learn(logits, _):
    return kl(logits().log_softmax(-1), (2 * logits()).log_softmax(-1), "none").sum(-1)


def minus_logsumexp(logits, ids):
    return picked(x := logits(), ids) - x.logsumexp(-1)


# Each takes a function that makes the logits. With it is the most of stock's peak that it may take.
LOSSES = {
    "gather": (lambda logits, ids: picked(logits().log_softmax(-1), ids), 0.70),
    "shifted": (lambda logits, ids: picked(logits()[:, 1:].log_softmax(-1), ids[:, 1:]), 0.70),
    "softmax": (lambda logits, ids: picked(logits().softmax(-1), ids), 0.70),
    "nll": (
        lambda logits, ids: F.nll_loss(logits().log_softmax(2).flatten(0, 1), ids.view(-1)),
        0.7,
    ),
    "logsumexp": (minus_logsumexp, 0.70),
    "logsumexp of two": (lambda logits, _: logits().logsumexp([0, -1], keepdim=True), 0.70),
    "kl_div of logs": (lambda logits, _: kl(logits().log_softmax(-1), teacher(logits)), 0.65),
    "kl_div by token": (
        lambda logits, _: kl(logits().log_softmax(-1), teacher(logits), "none").sum(-1),
        0.65,
    ),
    "kl_div": (
        lambda logits, _: kl(logits().log_softmax(-1), teacher(logits).exp(), "sum", False),
        0.65,
    ),
    "reverse kl_div": (lambda logits, _: kl(teacher(logits), logits().log_softmax(-1)), 0.65),
    "reverse kl_div and more": (with_entropy, 1),
    "both learn": (both_learn, 0.85),
    "transposed": (lambda logits, ids: F.cross_entropy(logits().transpose(1, 2), ids), 0.75),
    "pixels": (
        lambda logits, ids: F.cross_entropy(
            logits().view(1, SHAPE[2], *ids.shape), ids[None], reduction="none"
        ),
        0.75,
    ),
    "expanded gradient": (lambda logits, _: logits().log_softmax(1).sum(1), 0.70),
}
each_loss = pytest.mark.parametrize("name", LOSSES)


def forward(name, context, dtype=torch.float32):
    torch.manual_seed(0)
    rows, words = torch.randn(*SHAPE[:2], 2, dtype=dtype), torch.randn(2, SHAPE[2], dtype=dtype)
    ids = torch.randint(SHAPE[2], SHAPE[:2])
    with context():
        return LOSSES[name][0](lambda: rows @ words.requires_grad_(), ids), words


@each_loss
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_has_stocks_bits_in_every_backward(two_threads, name, dtype):
    def results(context):
        out, leaf = forward(name, context, dtype)
        seed = torch.randn_like(out) / 8
        return out, [torch.autograd.grad(out, leaf, seed, keeps) for keeps in (True, False)]

    assert_same(results(safe_ops.recompute), results(contextlib.nullcontext))


@each_loss
def test_second_derivative_and_batched_gradients(name):
    def results(context):
        out, leaf = forward(name, context)
        loss, seeds = out.square().mean(), torch.tensor([1.0, 3.0])
        batched = torch.autograd.grad(loss, leaf, seeds, True, is_grads_batched=True)
        (grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return batched, grad, torch.autograd.grad(loss + 99 * grad.square().sum(), leaf)

    assert_equal(results(safe_ops.recompute), results(contextlib.nullcontext))


@each_loss
def test_peak(name):
    def peak(context):
        return live_and_peak(lambda: forward(name, context)[0].sum().backward(), DEVICE)[1]

    peak(safe_ops.recompute)
    assert peak(safe_ops.recompute) <= LOSSES[name][1] * peak(contextlib.nullcontext)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_of_odd_shapes_along_each_dimension(two_threads, op, dtype):
    for shape in [(1, 70001), (70001, 1), (3, 5, 4999), (1021, 3, 17), (2, 1, 257, 131)]:
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        for dim in range(len(shape)):
            for view in (x, x.transpose(0, -1)):

                def results(view=view, dim=dim, x=x):
                    out = op(view, dim)
                    return out, torch.autograd.grad(out.sin().sum(), x)

                assert_same(safe_ops.recompute(results)(), results())


@pytest.mark.parametrize(
    "way", ["given", "hook", "alias", "prehook", "posthook", "shared", "asked"]
)
def test_gradient_that_anything_can_see_is_left_alone(way):
    def results():
        torch.manual_seed(0)
        x, seed, seen = torch.randn(300, 100, requires_grad=True), torch.randn(300, 100), []
        other, out = x.sin(), x.log_softmax(1)
        {
            "hook": lambda: out.register_hook(seen.append),
            "alias": lambda: out.register_hook(lambda grad: seen.append(grad.detach()[1:])),
            "prehook": lambda: out.grad_fn.register_prehook(seen.append),
            "posthook": lambda: out.grad_fn.register_hook(lambda _, grads: seen.append(grads)),
        }.get(way, tuple)()
        end = out if way == "given" else (out + other if way == "shared" else out) * 2
        return torch.autograd.grad(end, [x, out] if way == "asked" else x, seed), seed, seen

    assert_same(safe_ops.recompute(results)(), results())


@pytest.mark.parametrize("guard", [contextlib.nullcontext, safe_ops.protect])
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize(
    "op",
    [
        lambda s, t: kl(s, t),
        lambda s, t: kl(s, t.detach()),
        lambda s, t: kl(s, t.detach(), log_target=False),
        lambda s, _: s.logsumexp(1).sum(),
        lambda s, _: picked(s, s.argmax(-1)).sum(),
    ],
)
def test_a_write_raises_exactly_where_it_does_in_stock(guard, written, op):
    x = torch.rand(SHAPE, requires_grad=True)

    def result(context):
        with guard(), context():
            inputs = x + 0, x.flip(0)
            loss = op(*inputs)
        inputs[written].detach().add_(1)
        try:
            return torch.autograd.grad(loss, x)
        except RuntimeError as error:
            return STOCK_ERROR in str(error)

    assert_same(result(safe_ops.recompute), result(contextlib.nullcontext))


def test_infinities_and_bad_arguments_are_as_in_stock():
    x = torch.rand(SHAPE)
    x[0, 0], x[1, 1, 1], x[2, 2, :5] = -torch.inf, torch.inf, 0
    x.requires_grad_()

    def results():
        outs = x.logsumexp(-1), kl(x, x.flip(0), "none"), kl(x, x.detach(), "none", False)
        return [(out, torch.autograd.grad(out.sum(), x)) for out in outs]

    assert_equal(safe_ops.recompute(results)(), results())
    with safe_ops.recompute(), pytest.raises(IndexError, match="Dimension out of range"):
        x.logsumexp(3)
    with safe_ops.recompute(), pytest.raises(RuntimeError, match="same number of dimensions"):
        x.gather(0, torch.zeros(1, dtype=torch.long))


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_weight_that_each_time_step_normalises_is_not_kept(norm, dim):
    cell, x = norm(torch.nn.Linear(256, 256), dim=dim).eval(), torch.randn(4, 256)

    def step(context):
        with context():
            state = x
            for _ in range(40):
                state = cell(state).tanh()
        found.append(torch.autograd.grad(state.sum(), cell.parameters()))

    found = []
    ours, stock = (
        live_and_peak(lambda c=c: step(c), DEVICE)[1]
        for c in (safe_ops.recompute, contextlib.nullcontext)
    )
    assert_same(*found)
    assert ours < 0.3 * stock


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="the programs read tensors through NumPy")
def test_random_programs_never_have_a_higher_peak():
    assert [seed for seed in range(80) if peak_programs.excess(seed)] == []
