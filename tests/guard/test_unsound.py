"""protect() refuses what no copy can cure, and diagnose() leaves a healthy program alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from safe_ops import InplaceError, diagnose, protect

from ..harness import STOCK_ERROR, needs_native_engine, python
from ..saved.extension import triple_
from .siblings import CASES, Thrifty


def leaf():
    torch.manual_seed(0)
    return torch.randn(5, 4, requires_grad=True)


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:], lambda h: h.t()])
@pytest.mark.parametrize("is_read_before", [False, True])
def test_read_after_an_undeclared_write_is_refused(extension, part, is_read_before):
    with protect(), pytest.raises(InplaceError, match="Thrifty") as caught:
        h = leaf() * 1
        before = h.square().sum() if is_read_before else 0
        (before + Thrifty.apply(part(h), torch.exp_) + h.square().sum()).backward()
    assert caught.value.kind == "undeclared_write"


def test_undeclared_write_with_no_later_read_is_cured(extension):
    x = leaf()
    with protect():
        h = x * 1
        (h.square().sum() + Thrifty.apply(h, torch.exp_)).backward()
    torch.testing.assert_close(x.grad, 2 * x + x.exp())


@pytest.mark.parametrize("reentrant", [False, True])
def test_other_noise_is_refused_and_the_same_noise_is_not(extension, reentrant):
    def gradient(run):
        x = leaf()
        run(lambda t: F.dropout(t).sin(), x).sum().backward()
        return x.grad

    def checkpointed(preserves):
        return lambda f, x: checkpoint(f, x, use_reentrant=reentrant, preserve_rng_state=preserves)

    wanted = gradient(lambda f, x: f(x))
    with protect():
        assert torch.equal(gradient(checkpointed(True)), wanted)
        with pytest.raises(InplaceError, match="other noise"):
            gradient(checkpointed(False))


@needs_native_engine
def test_protect_refuses_other_noise_from_an_own_generator():
    with protect(), pytest.raises(InplaceError, match="other noise"):
        CASES["own_generator_is_drawn_again"].run()


def test_own_generator_that_is_seeded_inside_the_checkpoint_is_no_fault(extension):
    def block(t):
        return t * torch.rand(4, generator=torch.Generator().manual_seed(3))

    with diagnose() as guard:
        checkpoint(block, x := leaf(), use_reentrant=False).sum().backward()
    assert guard.faults == [] and torch.equal(x.grad, block(torch.ones(5, 4)))


def test_statistic_that_leaves_a_reentrant_checkpoint_for_a_log_is_no_fault(extension):
    log = []

    def block(t):
        log.append(t.square().mean())
        return t.sin()

    with diagnose() as guard:
        out = checkpoint(block, x := leaf(), use_reentrant=True)
        (out / log[0].detach()).sum().backward()
    assert guard.faults == []
    torch.testing.assert_close(x.grad, x.cos() / log[0])


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda n: nn.BatchNorm1d(n, affine=False)])
def test_gradient_penalty_through_a_batch_norm_is_no_fault(extension, norm):
    def program():
        real = leaf()
        critic = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 1))
        score = critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        (critic(torch.randn(5, 4)).mean() - score.mean() + slope.square().sum()).backward()
        return critic[0].weight.grad

    assert torch.equal(diagnose(program)(), program())


def test_keep_going_shows_the_error_that_ends_the_script_and_counts_once(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """import torch
cell, state = torch.nn.Linear(4, 4), torch.zeros(2, 4)
for step in range(3):
    state = cell(state)
    loss = cell(state).sum()
    state[0] = 0
    loss.backward()
"""
    )
    run = python("-m", "safe_ops", "run", "--diagnose", "--keep-going", script, status=1)
    assert "Traceback" in run.stderr and "carried_graph" in run.stderr
    assert "Fault 1, met 2 times" in run.stderr and "Fault 2, met 1 time:" in run.stderr


@needs_native_engine
def test_diagnose_reports_an_extension_that_writes_and_moves_no_version():
    with diagnose(), pytest.raises(InplaceError, match=STOCK_ERROR):
        loss = (h := leaf() * 1).square().sum()
        triple_(h)
        loss.backward()
