"""Each op, forward plus backward, beside eager and ``torch.compile``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import safe_ops

from .timing import Work, race, table_header, table_row

Op = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    label: str
    shape: tuple[int, ...]
    stock: Op
    ours: Op
    floor: float | None = None
    dtype: torch.dtype = torch.float32
    operand: Callable[[Tensor], Tensor] | None = None


def _masked_fill(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_fill(mask, 0)


def _flags(x: Tensor) -> Tensor:
    return torch.rand_like(x) < 0.5


def _add_relu(x: Tensor, other: Tensor) -> Tensor:
    return (x + other).relu_()


def _addend(x: Tensor) -> Tensor:
    return torch.randn_like(x, requires_grad=True)


def _chain(op: Op) -> Op:
    def eight(x: Tensor) -> Tensor:
        for _ in range(8):
            x = op(x)
        return x

    return eight


def _small_cases() -> Iterator[Case]:
    """Every op at 2^10 elements, where the call's overhead decides."""

    def case(name: str, stock: Op, ours: Op, **options: Any) -> Case:
        return Case(f"{name}, 2^10", (2, 2, 16, 16), stock, ours, 0.95, **options)

    def scatter(x: Tensor, index: Tensor) -> Tensor:
        return x.scatter(-1, index, 1)

    for name in ("relu", "leaky_relu", "relu6", "hardtanh", "dropout"):
        yield case(name, getattr(F, name), getattr(safe_ops, name))
    yield case(
        "threshold", lambda x: F.threshold(x, 0.1, 2.0), lambda x: safe_ops.threshold(x, 0.1, 2.0)
    )
    yield case("masked_zero", _masked_fill, safe_ops.masked_zero, operand=_flags)
    yield case("add_relu", _add_relu, safe_ops.add_relu, operand=_addend)
    yield case(
        "add_relu of a row", _add_relu, safe_ops.add_relu, operand=lambda x: _addend(x[0, 0, 0])
    )
    yield case("relu_dropout", lambda x: F.dropout(F.relu(x)), safe_ops.relu_dropout)
    yield case("scatter_onehot", lambda x: scatter(x, x.argmax(-1, True)), safe_ops.scatter_onehot)
    yield case(
        "scatter_onehot at an index",
        scatter,
        lambda x, index: safe_ops.scatter_onehot(x, -1, index),
        operand=lambda x: x.argmin(-1, True),
    )
    yield case(
        "relu_max_pool2d",
        lambda x: F.max_pool2d(F.relu(x), 2),
        lambda x: safe_ops.relu_max_pool2d(x, 2),
    )


def _cases(device: str) -> Iterator[Case]:
    on_cpu = device == "cpu"
    yield from _small_cases()
    yield Case("relu, 2^16", (2**16,), F.relu, safe_ops.relu)
    for power, floor in ((10, 0.95), (16, 1.0 if on_cpu else None)):
        chains = _chain(F.relu), _chain(safe_ops.relu)
        yield Case(f"relu, chain of 8, 2^{power}", (2**power,), *chains, floor)
    for power, floor in ((20, 1.1), (22, 1.4), (25, 1.0)) if on_cpu else ((22, None), (26, 1.15)):
        yield Case(f"relu, 2^{power}", (2**power,), F.relu, safe_ops.relu, floor)

    def case(name: str, stock: Op, ours: Op, floor: float, power: int = 22, **options: Any) -> Case:
        power += 0 if on_cpu else 4
        return Case(
            f"{name}, 2^{power}", (2**power,), stock, ours, floor if on_cpu else None, **options
        )

    yield case("relu, bfloat16", F.relu, safe_ops.relu, 1.4, 23, dtype=torch.bfloat16)
    yield case("leaky_relu", F.leaky_relu, safe_ops.leaky_relu, 1.4)
    yield case("masked_zero", _masked_fill, safe_ops.masked_zero, 4, operand=_flags)
    yield case("add_relu", _add_relu, safe_ops.add_relu, 1.7, operand=_addend)
    yield case(
        "relu_dropout",
        lambda x: F.dropout(F.relu(x), 0.1),
        lambda x: safe_ops.relu_dropout(x, 0.1),
        1.1,
    )
    yield Case(
        "scatter_onehot, [16, 3000, 16, 16]",
        (16, 3000, 16, 16),
        lambda x: x.scatter(1, x.argmax(1, keepdim=True), 1),
        lambda x: safe_ops.scatter_onehot(x, 1),
        1.5 if on_cpu else None,
    )
    yield Case(
        "relu_max_pool2d, [16, 64, 112, 112]",
        (16, 64, 112, 112),
        lambda x: F.max_pool2d(F.relu(x), 2),
        lambda x: safe_ops.relu_max_pool2d(x, 2),
        3 if on_cpu else None,
    )


def _work(op: Op, inputs: list[Tensor], grad: Tensor) -> Work:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(op(*inputs), leaves, grad)


def run(device: str, seconds: float, compiled: bool, only: str) -> dict[str, dict[str, float]]:
    """Print the table, and return eager's time over each rival's, by case."""
    table_header(
        "work", "eager, ms", "safe_ops", "torch.compile", "floor", "share of a copy's bandwidth"
    )
    speedups = {}
    for case in _cases(device):
        if only not in case.label:
            continue
        x = torch.randn(case.shape, dtype=case.dtype, device=device, requires_grad=True)
        inputs = [x, *([case.operand(x)] if case.operand else [])]
        grad = torch.randn_like(case.stock(*inputs))
        ops = {"eager": case.stock, "safe_ops": case.ours}
        if compiled:
            torch.compiler.reset()
            # Dynamo skips a bare function of torch, so give it one of its own to compile.
            ops["torch.compile"] = torch.compile(lambda *a, op=case.stock: op(*a), fullgraph=True)
        rivals = {name: _work(op, inputs, grad) for name, op in ops.items()}
        if case.ours is safe_ops.relu:
            rivals["copy"] = x.detach().clone
        times = race(rivals, seconds)
        ratios = {name: times["eager"] / times[name] for name in ops if name != "eager"}
        # Forward and backward each move what a copy does, and a bit for each element.
        moved = 2 + 1 / (8 * x.element_size())
        bandwidth = moved * times["copy"] / times["safe_ops"] if "copy" in times else None
        floor = (
            None
            if case.floor is None
            else f"{case.floor}{' MISSED' * (ratios['safe_ops'] < case.floor)}"
        )
        table_row(
            case.label,
            times["eager"] * 1e3,
            ratios["safe_ops"],
            ratios.get("torch.compile"),
            floor,
            bandwidth,
        )
        speedups[case.label] = ratios
    return speedups
