"""Each op at the sizes that have targets, through the code of ``python -m safe_ops bench``."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import safe_ops
from safe_ops._bench.cases import CASES, Case, Op, batch_norm, group_norm, top_k
from safe_ops._bench.measure import measure
from safe_ops._bench.tables import table_header, table_row

from .figures import against


class Row(NamedTuple):
    label: str
    case: Case
    shape: tuple[int, ...]
    target: float | None = None  # On a CPU, of eager's time over ours.
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format


def _chain(op: Op) -> Op:
    def eight(x: Tensor) -> Tensor:
        for _ in range(8):
            x = op(x)
        return x

    return eight


def _small_rows() -> Iterator[Row]:
    """Every op at 2^10 elements, where the call's overhead decides."""
    cases = {
        **CASES,
        "add_relu of a row": CASES["add_relu"]._replace(
            operands=lambda x: [torch.randn_like(x[0, 0, 0], requires_grad=True)]
        ),
        "scatter_onehot at an index": Case(
            lambda x, index: x.scatter(-1, index, 1),
            lambda x, index: safe_ops.scatter_onehot(x, -1, index),
            lambda x: [x.argmin(-1, True)],
        ),
    }
    for name, case in cases.items():
        yield Row(f"{name}, 2^10", case, (2, 2, 16, 16), 1.0 if name.endswith("norm_act") else 0.95)


def _rows(on_cpu: bool) -> Iterator[Row]:
    yield from _small_rows()
    relu = CASES["relu"]
    for power, target in ((10, 0.95), (16, 1.0)):
        chains = Case(_chain(relu.stock), _chain(relu.ours))
        yield Row(f"relu, chain of 8, 2^{power}", chains, (2**power,), target)
    for power, floor in ((16, None), (20, 1.1), (22, 1.4), (25 if on_cpu else 26, 1.0)):
        yield Row(f"relu, 2^{power}", relu, (2**power,), floor)

    power = 22 if on_cpu else 26
    yield Row(f"relu, bfloat16, 2^{power + 1}", relu, (2 ** (power + 1),), 1.4, torch.bfloat16)
    targets = {
        "leaky_relu": 1.4,
        "masked_zero": 4,
        "masked_fill": 4,
        "add_relu": 1.7,
        "relu_dropout": 1.1,
    }
    for name, target in targets.items():
        yield Row(f"{name}, 2^{power}", CASES[name], (2**power,), target)
    causal = CASES["masked_fill"]._replace(
        operands=lambda x: [x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1)]
    )

    def shaped(name: str, case: Case, shape: tuple[int, ...], target: float | None) -> Row:
        return Row(f"{name}, {list(shape)}", case, shape, target)

    yield shaped("masked_fill, causal", causal, (8, 32, 128, 128), None)
    yield shaped("scatter_onehot", top_k(1, 1), (16, 3000, 16, 16), 1.5)
    for k, shape, target in ((2, (16384, 64), 2), (8, (16384, 64), 2), (64, (256, 16384), 1)):
        yield shaped(f"scatter_onehot, k={k}", top_k(k), shape, target)
    yield shaped("relu_max_pool2d", CASES["relu_max_pool2d"], (16, 64, 112, 112), 3)
    batch = 8 if on_cpu else 128
    instance_norm = group_norm("leaky_relu")._replace(
        stock=lambda x, *affine: F.leaky_relu(F.instance_norm(x, None, None, *affine)),
        ours=lambda x, *affine: safe_ops.group_norm_act(
            x, x.size(1), *affine, activation="leaky_relu"
        ),
    )
    for name, case, sizes, first, last in (
        ("batch_norm_act, relu", batch_norm("relu"), (256, 28, 28), 2.0, 1.5),
        ("batch_norm_act, silu", batch_norm("silu"), (256, 28, 28), 2.0, 1.6),
        ("group_norm_act, silu", group_norm("silu"), (128, 64, 64), 2.5, 2.5),
        ("group_norm_act, gelu", group_norm("gelu"), (128, 64, 64), None, None),
        ("group_norm_act as instance norm, leaky_relu", instance_norm, (128, 64, 64), 3.5, 3.5),
    ):
        row = shaped(name, case, (batch, *sizes), first)
        yield row
        yield row._replace(
            label=f"{row.label}, channels-last", target=last, layout=torch.channels_last
        )


def run(device: str, seconds: float, compiled: bool, only: str) -> dict[str, dict[str, float]]:
    """Print the table, and return eager's time over each rival's, for the rows worth plotting."""
    titles = "eager, ms", "safe_ops (target)", "torch.compile", "share of a copy's bandwidth"
    table_header("work", *titles, *["host: ours, eager's, µs"] * (device != "cpu"))
    speedups = {}
    for row in _rows(device == "cpu"):
        if only not in row.label:
            continue
        x = torch.randn(row.shape, dtype=row.dtype, device=device).contiguous(
            memory_format=row.layout
        )
        is_small = x.numel() <= 2**10  # Nobody compiles such a call, so it is not worth the wait.
        figures = measure(
            row.case, x, seconds, compiled=compiled and not is_small, forward_too=False
        )
        both = figures.both
        ratios = {way: both["eager"].total / both[way].total for way in both if way != "eager"}
        table_row(
            row.label,
            both["eager"].total * 1e3,
            against(ratios["safe_ops"], row.target if device == "cpu" else None, at_least=True),
            ratios.get("torch.compile"),
            figures.bandwidth_share if x.numel() >= 2**20 else None,
            *[f"{both['safe_ops'].host * 1e6:.0f}, {both['eager'].host * 1e6:.0f}"]
            * (device != "cpu"),
        )
        if not is_small:
            speedups[row.label] = ratios
    return speedups
