"""recompute() on models that we did not write. ``make bench`` has the rest of them."""

import contextlib

import pytest
import torch

import safe_ops
from benchmarks.models import TASKS
from safe_ops._memory.allocations import live_and_peak

from ..harness import assert_same


@pytest.mark.parametrize(
    ("name", "autocast"),
    [
        ("MobileNetV2", False),
        ("EfficientNet-B0", False),
        ("GPT-2", False),
        ("UNet", False),
        ("Llama with LoRA", False),
        ("Llama, 256 wide", True),
        ("Llama, 32,000 words", False),
    ],
)
def test_same_bits_within_the_target_peak(name, autocast):
    make, target, _ = TASKS[name]
    task, results, peaks = make("cpu"), [], []
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]

    def step():
        with context(), torch.autocast("cpu", enabled=autocast):
            loss = task.loss()
        loss.backward()

    for context in (contextlib.nullcontext, safe_ops.recompute):  # noqa: B007
        torch.manual_seed(0)
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        peaks.append(live_and_peak(step)[1])
        results.append([parameter.grad for parameter in trained])
    assert_same(*results)
    assert peaks[1] <= target * peaks[0]
