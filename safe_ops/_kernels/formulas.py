"""The table of elementwise ops, each with its arithmetic in plain PyTorch.

A row's code is its place in ``Formulas`` of csrc/formulas.h.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# (x, other, a, b, bit) -> (result, bit)
Expression = Callable[[Tensor, Any, float, float, Any], tuple[Tensor, Any]]


class Formula(NamedTuple):
    name: str
    # The formula that maps a gradient, given the same constant a.
    backward: int
    expression: Expression
    # Whether it reads its bit, and what a true flag from the caller then means.
    gate: Literal["pass", "block"] | None = None
    # An activation sets the bit. Stock's gradient then has an edge to its input.
    activation: bool = False


FORMULAS: list[Formula] = []


def _row(name: str, backward: int | None, expression: Expression, **traits: Any) -> int:
    code = len(FORMULAS)
    FORMULAS.append(Formula(name, code if backward is None else backward, expression, **traits))
    return code


def _linear(name: str, function: Callable[[Tensor, float, Tensor], Tensor]) -> int:
    """A backward map. Being linear and diagonal, it is its own backward."""
    return _row(name, None, lambda x, _, a, b, bit: (function(x, a, bit), bit), gate="pass")


def _activation(name: str, backward: int, expression: Expression, **traits: Any) -> int:
    return _row(name, backward, expression, activation=True, **traits)


def _relu(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.relu(x), ~(x <= 0)  # NaN must pass, so negate <=.


def _relu_dropout(x: Tensor, scale: float, kept: Tensor) -> tuple[Tensor, Tensor]:
    result, passes = _relu(x)
    return result * (kept.to(x.dtype) * scale), passes & kept


# These differ on an infinite gradient: a selected zero stays zero, a product is NaN.
SELECT = _linear("select", lambda x, a, bit: torch.where(bit, x, 0))
LEAK = _linear("leak", lambda x, a, bit: torch.where(bit, x, x * a))
DROPOUT = _linear("dropout", lambda x, a, bit: x * (bit.to(x.dtype) * a))
SELECT_SCALED = _linear("select_scaled", lambda x, a, bit: torch.where(bit, x * a, 0))

COPY = _row("copy", None, lambda x, _, a, b, bit: (x, bit))
MASKED_FILL = _row(
    "masked_fill", SELECT, lambda x, _, a, b, bit: (torch.where(bit, x, a), bit), gate="block"
)
RELU = _activation("relu", SELECT, lambda x, *_: _relu(x))
LEAKY_RELU = _activation("leaky_relu", LEAK, lambda x, _, a, b, bit: (F.leaky_relu(x, a), x > 0))
THRESHOLD = _activation(
    "threshold", SELECT, lambda x, _, a, b, bit: (F.threshold(x, a, b), ~(x <= a))
)
HARDTANH = _activation(
    "hardtanh", SELECT, lambda x, _, a, b, bit: (x.clamp(a, b), (x > a) & (x < b))
)
ADD_RELU = _activation("add_relu", SELECT, lambda x, other, *_: _relu(x + other))
RELU_DROPOUT = _activation(
    "relu_dropout", SELECT_SCALED, lambda x, _, a, b, bit: _relu_dropout(x, a, bit), gate="pass"
)
