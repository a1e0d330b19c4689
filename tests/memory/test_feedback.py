"""A feature says what it has saved, and says so if that is nothing."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._memory import recompute as recomputing
from safe_ops._memory import report as reporting
from safe_ops._memory.trial import Figures

from ..harness import needs_native_engine, python

ACTIVATION_BYTES = 1024 * 512 * 4


def network(activation=nn.GELU):
    return nn.Sequential(nn.Linear(512, 512), activation(), nn.Linear(512, 1))


def batch():
    return torch.randn(1024, 512)


@pytest.fixture
def first_blocks(monkeypatch):
    monkeypatch.setattr(recomputing, "_blocks_to_go", 3)


@needs_native_engine
def test_dropped_bytes_counts_what_was_not_kept():
    model = network()
    with safe_ops.recompute() as block:
        assert block.dropped_bytes == 0
        loss = model(batch()).sum()
        assert block.dropped_bytes == ACTIVATION_BYTES
    loss.backward()
    with safe_ops.recompute():
        model(batch())
    assert block.dropped_bytes == ACTIVATION_BYTES
    with block, block:
        model(batch())
    assert block.dropped_bytes == 2 * ACTIVATION_BYTES


@needs_native_engine
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda: checkpoint(network(), batch(), use_reentrant=False), "checkpoints"),
        (lambda: network(nn.Tanh)(batch()), "no cheap op"),
    ],
)
def test_blocks_that_drop_nothing_warn_once(first_blocks, forward, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for _ in range(7):
            with safe_ops.recompute():
                forward()
    assert [warning.filename for warning in caught] == [__file__]


@needs_native_engine
def test_no_warning_for_little_work_or_after_a_saving(first_blocks):
    small = [lambda: network(nn.Tanh)(torch.ones(512))] * 5
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for forward in [
            *small,
            lambda: network()(batch()),
            *[lambda: network(nn.Tanh)(batch())] * 5,
        ]:
            with safe_ops.recompute():
                forward()
    assert recomputing._blocks_to_go == 0


@needs_native_engine
@pytest.mark.slow
def test_run_ends_with_the_total(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\nx = torch.ones(1000, 1000, requires_grad=True)\n"
        "for _ in range(3):\n    torch.nn.functional.gelu(x @ x).square().sum().backward()\n"
    )
    run = python("-m", "safe_ops", "run", "--recompute", script)
    assert run.stderr == "safe_ops: recompute() dropped 12.0 MB in all.\n"


def test_convert_warns_if_it_gains_nothing():
    blocks = (nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Dropout(0)) for _ in range(3))
    for model in (network(), nn.Sequential(nn.Conv2d(3, 4, 16, 16), *blocks)):
        with pytest.warns(RuntimeWarning, match="changed no layer"):
            safe_ops.convert(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        safe_ops.convert(nn.Conv2d(3, 4, 1)), safe_ops.convert(network(nn.ReLU))


@needs_native_engine
def test_report_takes_the_users_own_step():
    frozen, image = network(nn.ReLU).requires_grad_(False), batch().requires_grad_()
    report = safe_ops.memory_report(frozen, lambda model: model(image * 2).sin().mean())
    assert report.kept["stock"] >= ACTIVATION_BYTES > 10 * report.kept["convert()"]
    assert report.peak["stock"] and image.grad is None


@pytest.mark.parametrize("noise", [0.8, 1, 1.25])
def test_noise_in_the_times_does_not_change_the_advice(noise):
    seconds = {"stock": 1, "recompute()": 1.1 * noise, "checkpointing": 1.1 / noise**0.5}
    peaks = {"stock": 100, "recompute()": 52, "checkpointing": 50}
    figures = {way: Figures({}, peaks[way], seconds[way]) for way in peaks}
    assert reporting._best(figures) == "recompute()"


@pytest.mark.slow
def test_self_check_has_a_line_for_each_feature():
    lines = re.findall(r"^  (.+): passed$", python("-m", "safe_ops").stdout, re.MULTILINE)
    assert {"the ops", "fuse()", "recompute()", "protect()", "diagnose()"} < set(lines)
