"""cross_entropy inside recompute(), which works on a few rows at a time."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._autograd import graph
from safe_ops._memory.allocations import live_and_peak

from ..harness import (
    DEVICE,
    DTYPES,
    ROOT,
    STOCK_ERROR,
    assert_equal,
    assert_same,
    needs_native_engine,
    python,
)

pytestmark = needs_native_engine

ROWS, WORDS = (129, 8501) if DEVICE == "cpu" else (1025, 17001)


@pytest.fixture(autouse=True)
def _on_the_device():
    with torch.device(DEVICE) if DEVICE != "cpu" else contextlib.nullcontext():
        yield


def make(dtype=torch.float32):
    target = torch.randint(WORDS, (ROWS,))
    target[::5] = -100
    return (3 * torch.randn(ROWS, WORDS, dtype=dtype)).requires_grad_(), target


def is_chunked(loss):
    return any("Chunked" in node.name() for node in graph.walk([loss.grad_fn], set()))


def both(program, chunked=True):
    """program(context) gives the loss and its gradients."""
    wanted, got = program(contextlib.nullcontext), program(safe_ops.recompute)
    assert is_chunked(got[0]) == chunked
    for ours, stocks in zip(got, wanted, strict=True):
        assert_same(ours, stocks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_has_stocks_bits(two_threads, dtype, reduction):
    x, target = make(dtype)
    for weight, smoothing in itertools.product((None, torch.rand(WORDS, dtype=dtype)), (0.0, 0.1)):

        def program(context, weight=weight, smoothing=smoothing):
            with context():
                loss = F.cross_entropy(
                    x * 1, target, weight, reduction=reduction, label_smoothing=smoothing
                )
            return loss, *torch.autograd.grad(loss, x, torch.full_like(loss, 0.3))

        both(program, DEVICE == "cpu" or (not smoothing and weight is None))


def test_ignored_rows_and_infinite_logits():
    x, target = make()
    x.data[:, 7], x.data[3, 9] = -torch.inf, torch.nan
    for labels, ignored in [(target.clamp_min(0), 0), (torch.full_like(target, 5), 5)]:

        def program(context, labels=labels, ignored=ignored):
            with context():
                loss = F.cross_entropy(x, labels, ignore_index=ignored)
            return loss, *torch.autograd.grad(loss, x)

        both(program)


@pytest.mark.parametrize("guard", [contextlib.nullcontext, safe_ops.protect, safe_ops.diagnose])
@pytest.mark.parametrize(
    "write", [None, torch.Tensor.zero_, lambda t: t.detach().cpu().numpy().fill(0)]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_stay_the_programs_own(guard, write, autocast):
    head, (_, target), x = torch.nn.Linear(8, WORDS), make(), torch.randn(ROWS, 8)

    def program(context):
        with guard(), context(), torch.autocast(DEVICE, torch.bfloat16, autocast):
            logits = head(x).float()
            loss = F.cross_entropy(logits, target)
            if write:
                write(logits)
        first = torch.autograd.grad(loss, head.weight, retain_graph=True)
        return loss, *first, *torch.autograd.grad(loss, head.weight), logits

    both(program)


def test_protect_still_cures_what_comes_before_it():
    head, (_, target) = torch.nn.Linear(8, WORDS), make()
    x = torch.randn(ROWS, 8, requires_grad=True)

    def program(context):
        with safe_ops.protect(parameters="allow"), context():
            hidden = x.tanh().mul_(2)
            loss = F.cross_entropy(head(hidden), target)
            hidden.zero_()
        head.weight.detach().neg_()
        grads = torch.autograd.grad(loss, [x, head.weight])
        head.weight.detach().neg_()
        return loss, *grads

    both(program)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_second_derivative_and_batched_gradients(smoothing):
    x, target = make()

    def program(context):
        with context():
            loss = F.cross_entropy(x * 1, target, label_smoothing=smoothing)
        seeds = torch.tensor([1.0, 3.0])
        batched = torch.autograd.grad(loss, x, seeds, is_grads_batched=True, retain_graph=True)
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss, *batched, grad, *torch.autograd.grad(loss + 99 * grad.square().sum(), x)

    both(program, DEVICE == "cpu" or not smoothing)


def test_what_is_not_covered_stays_stocks():
    x, target = make()
    for call in [
        lambda: F.cross_entropy(x[:4], target[:4]),
        lambda: F.cross_entropy(x, x.detach().softmax(1)),
        lambda: F.cross_entropy(x.t()[None], target[None]),
        lambda: checkpoint(F.cross_entropy, x, target, use_reentrant=False),
    ]:

        def program(context, call=call):
            with context():
                loss = call()
                return loss, *torch.autograd.grad(loss, x)

        both(program, chunked=False)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's assertion would end the process")
def test_errors_are_stocks():
    x, target = make()
    with safe_ops.recompute():
        with pytest.raises(IndexError, match=f"Target {WORDS} is out of bounds"):
            F.cross_entropy(x, torch.full_like(target, WORDS))
        with pytest.raises(ValueError, match="batch_size"):
            F.cross_entropy(x, target[1:])
        once, written = F.cross_entropy(x, target.clone()), F.cross_entropy(x, target)
    target.zero_()
    once.backward()
    for loss, message in [(once, "a second time"), (written, STOCK_ERROR)]:
        with pytest.raises(RuntimeError, match=message):
            loss.backward()


def test_compiled_and_transformed_losses_are_stocks():
    x, target = make()

    def loss(x):
        return F.cross_entropy(x, target)

    wanted = torch.func.grad(loss)(x)
    with safe_ops.recompute():
        assert_equal(torch.func.grad(loss)(x), wanted)
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(compiled, x)[0], wanted)


def test_peak_is_one_tensor_of_the_logits_size_where_stock_has_three():
    head, (x, target) = torch.nn.Linear(2, WORDS), make()

    def step(context):
        with context():
            loss = F.cross_entropy(head(torch.ones(ROWS, 2)), target)
        loss.backward()

    step(safe_ops.recompute)
    stock, ours = (
        live_and_peak(lambda c=context: step(c), DEVICE)[1] / x.nbytes
        for context in (contextlib.nullcontext, safe_ops.recompute)
    )
    in_place = DEVICE == "cpu"
    assert stock > 2.9 and ours < (1.35 if in_place else 2.35)


def test_second_derivative_peaks_no_higher_than_stocks():
    h, w = (torch.randn(n, 4, requires_grad=True) for n in (600, 1000))
    target = torch.randint(1000, (600,))

    def peak(context):
        def step():
            with context():
                loss = F.cross_entropy(h @ w.T, target)
            torch.autograd.grad(loss, h, create_graph=True)[0].square().sum().backward()

        step()
        return live_and_peak(step, DEVICE)[1] / (600 * 1000 * 4)

    assert peak(safe_ops.recompute) < peak(contextlib.nullcontext) + 0.125


@pytest.mark.slow
def test_narrow_logits_under_the_rules_of_cudas_autocast():
    """There cross_entropy is not cast as a whole, while log_softmax and nll_loss are widened."""
    code = """
        import contextlib, torch, safe_ops
        from torch.nn import functional as F
        from tests.memory.test_loss import is_chunked

        def widened(x, dim, dtype=None):
            with torch.autocast("cpu", enabled=False):
                return x.log_softmax(dim, dtype=dtype or torch.float32)

        rules = torch.library.Library("aten", "IMPL")
        rules.impl("cross_entropy_loss", torch.library.fallthrough_kernel, "AutocastCPU")
        rules.impl("log_softmax.int", widened, "AutocastCPU")
        x, target = torch.randn(512, 4096).bfloat16().requires_grad_(), torch.arange(512)
        for forward in (True, False):
            results = []
            for context in (contextlib.nullcontext, safe_ops.recompute):
                with torch.autocast("cpu"):
                    with context(), torch.autocast("cpu", enabled=forward):
                        loss = F.cross_entropy(x * 2, target)
                    results.append((loss, *torch.autograd.grad(loss, x, retain_graph=True)))
            assert is_chunked(loss) and (loss.dtype == torch.float32) == forward
            torch.testing.assert_close(*results, rtol=0, atol=0)
    """
    python(code=code, cwd=ROOT)
