"""The kernels at the sizes that fill a large GPU, each beside its target there."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safe_ops._bench.cases import CASES, top_k
from safe_ops._bench.tables import table_header, table_row
from safe_ops._kernels.activations import Activation
from safe_ops._ops.norm import Kind, fused_norm

from .figures import against, race

# The shape, the groups, the activation, whether there is a residual, and the target.
NORMS = {
    "batch norm and ReLU": ((256, 64, 112, 112), 0, "relu", False, 0.9),
    "batch norm, sum and ReLU": ((256, 256, 56, 56), 0, "relu", True, 0.9),
    "batch norm, sum and ReLU, small planes": ((256, 2048, 7, 7), 0, "relu", True, 0.9),
    "batch norm and ReLU, 13 MB": ((256, 512, 7, 7), 0, "relu", False, None),
    "batch norm and SiLU": ((256, 144, 56, 56), 0, "silu", False, 0.85),
    "group norm and SiLU": ((64, 128, 64, 64), 32, "silu", False, 0.8),
    "group norm and SiLU, 10 MB": ((4, 320, 64, 64), 32, "silu", False, None),
    "instance norm and LeakyReLU": ((32, 32, 192, 192), 32, "leaky_relu", False, None),
}
_LARGE = 256, 64, 64, 64
OPS = {
    "relu": (CASES["relu"], _LARGE, None),
    "relu_max_pool2d": (CASES["relu_max_pool2d"], _LARGE, 1.9),
    "scatter_onehot, top 8": (top_k(8), (65536, 256), 4.5),
    "scatter_onehot over channels": (top_k(1, 1), (64, 3000, 16, 16), 1.25),
    "scatter_onehot over words": (top_k(1), (2048, 32000), 1.25),
    "dropout": (CASES["dropout"], _LARGE, 0.95),
    "relu_dropout": (CASES["relu_dropout"], _LARGE, 1.5),
}


def _both_ways(op: Callable[..., Any], inputs: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(op(*inputs), inputs, grad)


def _input(shape: tuple[int, ...], dtype: torch.dtype, device: str, is_tiny: bool) -> Tensor:
    """A CPU gets a smaller batch, and no targets."""
    batch = 2 if is_tiny else shape[0] if device != "cpu" else math.ceil(shape[0] / 32) + 1
    return torch.randn(batch, *shape[1:], dtype=dtype, device=device)


def _norm(groups: int, formula: str, x: Tensor, weight: Tensor, bias: Tensor, *more: Tensor) -> Any:
    kind, activation = Kind.GROUP if groups else Kind.BATCH, Activation(formula, 0.01)
    options: Any = {"groups": groups, "activation": activation, "residual": next(iter(more), None)}
    return fused_norm(x, kind, weight, bias, 1e-5, **options)


def run(device: str, seconds: float, only: str, is_tiny: bool) -> None:
    """A norm moves its tensor at least eight times, or ten with a residual. A copy does twice."""
    table_header("channels-last norm in bfloat16", "shape", "share of a copy's speed (target)")
    source = _input((2**14, 2**14), torch.float32, device, is_tiny)
    for name, (shape, groups, formula, has_residual, target) in NORMS.items():
        if only not in name:
            continue
        x = _input(shape, torch.bfloat16, device, is_tiny).to(memory_format=torch.channels_last)
        inputs = [x, *torch.ones(2, shape[1], device=device), *[x.clone()] * has_residual]
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        work = functools.partial(_both_ways, functools.partial(_norm, groups, formula), inputs, x)
        times = race({"copy": source.clone, "ours": work}, seconds, device)
        share = (4 + has_residual) * x.nbytes / source.nbytes * times["copy"] / times["ours"]
        table_row(
            name, str([*x.shape]), against(share, target if x.is_cuda else None, at_least=True)
        )

    table_header("op: eager's time over ours (target)", "shape", "float32", "bfloat16")
    for name, (case, sizes, least) in OPS.items():
        cells = []
        for dtype in (torch.float32, torch.bfloat16) * (only in name):
            x = _input(sizes, dtype, device, is_tiny).requires_grad_()
            grad = torch.randn_like(case.stock(x))
            ops = {"eager": case.stock, "ours": case.ours}
            rivals = {way: functools.partial(_both_ways, op, [x], grad) for way, op in ops.items()}
            eager, ours = race(rivals, seconds, device).values()
            cells.append(against(eager / ours, least if x.is_cuda else None, at_least=True))
        if cells:
            table_row(name, str([*x.shape]), *cells)
