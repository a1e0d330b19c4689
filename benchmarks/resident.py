"""What the process gains from ``recompute()``, beside what the tensors do. It needs Linux."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import safe_ops
from safe_ops._bench.tables import table_header, table_row
from safe_ops._memory.allocations import live_and_peak

from .figures import against
from .models import TASKS

# The targets, as shares of stock's growth.
_MODELS = {"EfficientNet-B0": 0.55, "Llama, 256 wide": 0.72, "ViT-S": 0.80, "ResNet-50": 0.80}
_STEPS = 6


def _status(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def _measure(label: str, recomputes: bool) -> dict[str, int]:
    """The weights, their gradients and the first use of each library come before the baseline."""
    torch.set_num_threads(2)
    task, context = (
        TASKS[label][0]("cpu"),
        safe_ops.recompute if recomputes else contextlib.nullcontext,
    )
    with context():
        for weight in task.model.parameters():
            weight.grad = torch.zeros_like(weight)

    def step() -> None:
        with context():
            loss = task.loss()
        loss.backward()

    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = _status("VmRSS")
    for _ in range(_STEPS):
        step()
    growth = {"peak": _status("VmHWM") - before, "after": _status("VmRSS") - before}
    return {**growth, "tensors": live_and_peak(step)[1]}


def _in_new_process(label: str, way: str, **variables: str) -> dict[str, int]:
    command = [sys.executable, "-m", __name__, label, way]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def run(only: str) -> None:
    table_header(
        "model",
        "stock's growth, MB",
        "recompute(): tensors",
        "peak resident (target)",
        "resident afterwards",
        "peak with SAFE_OPS_ALLOCATOR=stock",
    )
    for label, target in _MODELS.items():
        if only in label:
            stock, ours = (_in_new_process(label, way) for way in ("stock", "recompute"))
            without = _in_new_process(label, "recompute", SAFE_OPS_ALLOCATOR="stock")
            table_row(
                label,
                f"{stock['peak'] / 1e6:.0f}",
                ours["tensors"] / stock["tensors"],
                against(ours["peak"] / stock["peak"], target),
                ours["after"] / stock["after"],
                without["peak"] / stock["peak"],
            )


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2] == "recompute")))
