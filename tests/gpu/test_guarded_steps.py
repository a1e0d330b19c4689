"""The ops, the patch and the guards against stock, in model-written programs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._ops import node

from ..harness import DEVICE, needs_native_engine, saved_bytes
from .steps import (
    CL,
    CUDA,
    backlog,
    exact,
    loss_of,
    network,
    new_stream,
    on,
    overwriting,
    randn,
    replayed,
    same,
    settle,
    step,
    twins,
)

pytestmark = [pytest.mark.slow, needs_native_engine]


def test_graph_capture_under_recompute_protect_and_the_patch():
    """None of them copies on the default stream or reads a result back during a capture."""
    for context in (safe_ops.recompute, safe_ops.protect, lambda: safe_ops.patch(ops="all")):
        model, x = network(), randn(8, 3, 16, 16)
        step(model, x, context)
        replay = replayed(functools.partial(step, model, x, context))
        x.normal_()
        same(replay(), step(model, x), context)


def test_protect_cures_inside_a_checkpoint_on_autograds_thread():
    """The cures of chunk and of ctx attributes need state that is local to a Python thread."""
    x = randn(64, 64, grad=True)
    (wanted,) = torch.autograd.grad(overwriting(x, False), x)
    for reentrant in (False, True):
        x.grad = None
        with safe_ops.protect():
            checkpoint(overwriting, x, use_reentrant=reentrant).backward()
        assert_close(x.grad, wanted, msg=f"{reentrant=}")


def test_diagnose_names_a_write_inside_a_reentrant_checkpoint():
    """The fault happens on autograd's thread, and must still reach guard.faults with its line."""

    def faulty(t):
        h = t.tanh()
        h.mul_(2)
        return h.sum()

    x = randn(64, grad=True)
    try:
        with safe_ops.diagnose() as guard:
            checkpoint(faulty, x, use_reentrant=True).backward()
    except safe_ops.InplaceError as error:
        assert error.written_at.line == "h.mul_(2)" and len(guard.faults) == 1, error
    else:
        raise AssertionError("nothing was raised")


def test_patch_of_the_forward_holds_in_a_later_recomputation():
    """A non-reentrant checkpoint recomputes on autograd's thread, after the patch has ended."""
    x = randn(64, 64, grad=True)
    with safe_ops.patch():
        loss = checkpoint(
            lambda t: torch.relu(t * 2).add_(1).square(), x, use_reentrant=False
        ).sum()
    same(
        torch.autograd.grad(loss, x), torch.autograd.grad((torch.relu(x * 2) + 1).square().sum(), x)
    )


def test_protect_sees_fused_and_foreach_optimizers():
    """A step between forward and backward leaves the gradient of the forward that ran."""
    x = randn(8, 3, 16, 16)
    for options in ({"fused": True}, {"foreach": True}):
        ours, _ = twins()
        wanted, leaf = step(ours, x), x.clone().requires_grad_()
        for parameter in ours.parameters():
            parameter.grad = torch.ones_like(parameter)
        with exact():
            with safe_ops.protect(parameters="allow"):
                loss = loss_of(ours(leaf))
            torch.optim.AdamW(ours.parameters(), 0.5, **options).step()
            same(torch.autograd.grad(loss, leaf)[0], wanted[1], options)


def test_input_refilled_from_pinned_memory_on_a_copy_stream():
    """A prefetcher overwrites the saved batch without blocking, and protect() copies it in time."""
    w, x = randn(1024, 8, grad=True), randn(1024, 1024)
    (wanted,) = torch.autograd.grad(loss_of(x @ w), w)
    host = torch.zeros(1024, 1024, pin_memory=CUDA)
    with safe_ops.protect():
        loss = loss_of(x @ w)
    with on(new_stream()):
        backlog()
        x.copy_(host, non_blocking=True)
    same(torch.autograd.grad(loss, w)[0], wanted)
    settle()


def test_dropout_has_stocks_bits_and_random_state():
    """native_dropout and the in-place form round and draw in ways of their own."""
    state = torch.cuda.get_rng_state if CUDA else torch.get_rng_state

    def fused(t, p, inplace):
        return safe_ops.relu_dropout(t, p, inplace=inplace)

    def unfused(t, p, inplace):
        return F.dropout(F.relu(t, inplace), p, inplace=inplace)

    plain = [
        lambda t, p, inplace, op=op: op(t, p, True, inplace) for op in (safe_ops.dropout, F.dropout)
    ]
    views = [
        lambda t: t,
        lambda t: t.contiguous(memory_format=CL),
        lambda t: t.flatten()[1:],
        lambda t: t[:, ::2],
    ]
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        leaf = randn(4, 6, 8, 10, dtype=dtype, grad=True)
        for p in (0.1, 0.15, 0.3, 0.7, 0.9):
            for inplace in (False, True):
                for number, view in enumerate(views):
                    for pair in (plain, (fused, unfused))[: 1 if inplace else 2]:
                        results = []
                        for op in pair:
                            torch.manual_seed(0)
                            out = op(view(leaf * 1), p, inplace)
                            grad = torch.autograd.grad(out, leaf, view(leaf.detach()))
                            results.append(
                                (out.detach(), grad, state(), torch.tensor(out.stride()))
                            )
                        same(*results, (dtype, p, inplace, number, pair is plain))


def test_narrow_bounds_are_compared_as_cuda_does():
    """hardtanh, threshold and leaky_relu on every 16-bit value, with constants that do not fit."""
    for dtype in (torch.float16, torch.bfloat16):
        values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype)
        leaf = values[values.isfinite()].requires_grad_()
        for name, constants in (
            ("hardtanh", (-0.1, 0.3)),
            ("threshold", (0.1, 0.7)),
            ("threshold", (0.3, 0.7)),
            ("leaky_relu", (0.1,)),
        ):
            results = []
            for home in (safe_ops, F):
                out = getattr(home, name)(leaf, *constants)
                results.append(
                    (out.detach(), *torch.autograd.grad(out, leaf, torch.full_like(out, 0.77)))
                )
            same(*results, (dtype, name, constants))


@pytest.mark.parametrize("layout", [torch.contiguous_format, CL])
def test_stocks_fused_dropout_is_kept_with_a_packed_mask(layout):
    assert safe_ops.active_backend(DEVICE) != "torch"
    x, results = randn(4, 6, 8, 10).contiguous(memory_format=layout).requires_grad_(), []
    for op in (node.ops.native_dropout, lambda t, p: torch.native_dropout(t, p, True)[0]):
        torch.manual_seed(0)
        out = op(x, 0.5)
        results.append(
            (
                out.detach(),
                *torch.autograd.grad(out, x, x.detach()),
            )
        )
    same(*results)
    assert saved_bytes(lambda: node.ops.native_dropout(x, 0.5))[1] < x.numel() / 7
