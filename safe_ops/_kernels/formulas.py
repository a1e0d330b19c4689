"""The elementwise ops, each defined once for plain PyTorch and for Triton.

An expression is the arithmetic of one element. It is given the input ``x``, a second input
``other``, the constants ``a`` and ``b``, and its mask bit, and returns the result and the
bit. Triton compiles the same source, so it may use only operators, ``where`` and
``rectify``. csrc/kernels/formulas.h has a functor of the same name for each.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, empty_like, where

from .._torch import stock as original
from .._torch.stock import rectify
from .layout import empty_pointwise, is_settled

Result = tuple[Tensor, Tensor]
Saved = Literal["input", "output", "operand"] | None
Expression = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Result]
# Stock's op, given the same five arguments, with the constants as numbers.
Stock = Callable[[Tensor, Tensor, float, float, Tensor], Tensor]


class Formula(NamedTuple):
    name: str
    expression: Expression
    stock: Stock
    # The formula that maps a gradient, given a as both of its constants.
    backward: str
    # Whether it reads its bit, and what a true flag from the caller then means.
    gate: Literal["pass", "block"] | None = None
    # An activation sets the bit. Stock's gradient then has an edge to its input.
    activation: bool = False
    binary: bool = False
    # The rest is how stock's op behaves. The C++ node is given these too.
    # Which of the caller's tensors it saves, out of place and in place.
    saves: tuple[Saved, Saved] = None, None
    # Its result's strides: see empty_result().
    result: Literal["pointwise", "preserved", "contiguous", "composite"] = "pointwise"
    # For a composite op, a tensor with those strides, given the input and the operand.
    composite: Callable[[Tensor, Tensor], Tensor] | None = None
    # Whether its gradient has the layout of the incoming one, and not that of the activation.
    follows_grad: bool = False

    def empty_result(self, x: Tensor, operand: Any) -> Tensor:
        """A tensor with the strides of stock's result, even in the dimensions of size 1."""
        if self.result == "contiguous":
            return x.new_empty(x.shape)
        if self.composite and not is_settled(x):
            return self.composite(x, operand)
        return empty_like(x) if self.result == "preserved" else empty_pointwise(x)

    def apply(self, x: Tensor, other: Any, a: float, b: float, bit: Any) -> Result:
        """Run the expression in plain PyTorch."""
        return self.expression(x, other, x.new_full((), a), x.new_full((), b), bit)


def _formula(stock: Stock, backward: str = "", **traits: Any) -> Callable[[Expression], Formula]:
    return lambda f: Formula(f.__name__, f, stock, backward or f.__name__, **traits)


def _activation(stock: Stock, backward: str, **traits: Any) -> Callable[[Expression], Formula]:
    return _formula(stock, backward, activation=True, **traits)


def _like_dropout(x: Tensor, _: Tensor) -> Tensor:
    """On the CPU stock multiplies by its noise. On a GPU it has a kernel of its own."""
    return x * empty_like(x) if x.is_cpu else empty_like(x)


# The four backward maps. Each is linear and diagonal, and so its own backward. They differ
# on an infinite gradient: a selected zero stays zero, and a product is NaN. Dropout scales
# by b, since on a GPU stock's forward and backward round their scales differently.


@_formula(lambda x, _, a, b, bit: x.masked_fill(~bit, 0), gate="pass")
def select(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return where(bit, x, 0.0), bit


@_formula(lambda x, _, a, b, bit: x.where(bit, x * a), gate="pass")
def leak(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return where(bit, x, x * a), bit


@_formula(
    lambda x, _, a, b, bit: x * bit * b,
    gate="pass",
    result="composite",
    composite=_like_dropout,
    follows_grad=True,
)
def dropout(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return x * where(bit, b, 0.0), bit


@_formula(lambda x, _, a, b, bit: (x * a).masked_fill(~bit, 0), gate="pass")
def select_scaled(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return where(bit, x * a, 0.0), bit


@_formula(lambda x, *_: x.clone())
def copy(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return x, bit


@_formula(
    lambda x, _, a, b, bit: x.masked_fill(~bit, a),
    "select",
    gate="block",
    saves=("operand", "operand"),
    result="contiguous",
)
def masked_fill(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return where(bit, x, a), bit


@_activation(lambda x, *_: rectify(x), "select", saves=("output", "output"))
def relu(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return rectify(x), ~(x <= 0)  # NaN must pass, so negate <=.


@_activation(lambda x, _, a, b, bit: original.leaky_relu(x, a), "leak", saves=("input", "output"))
def leaky_relu(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    bit = x > 0
    return where(bit, x, x * a), bit


@_activation(lambda x, _, a, b, bit: original.threshold(x, a, b), "select", saves=("input", None))
def threshold(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    bit = ~(x <= a)
    return where(bit, x, b), bit


@_activation(
    lambda x, _, a, b, bit: original.hardtanh(x, a, b),
    "select",
    saves=("input", None),
    result="preserved",
    follows_grad=True,
)
def hardtanh(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return where(x < a, a, where(x > b, b, x)), ~((x <= a) | (x >= b))


@_activation(
    lambda x, other, *_: rectify(x + other),
    "select",
    binary=True,
    saves=("output", "output"),
    result="composite",
    composite=lambda x, other: empty_pointwise(x + other),
)
def add_relu(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    total = x + other
    return rectify(total), ~(total <= 0)


@_activation(
    lambda x, _, a, b, bit: rectify(x) * bit * b,
    "select_scaled",
    gate="pass",
    result="composite",
    composite=lambda x, kept: _like_dropout(rectify(x), kept),
)
def relu_dropout(x: Tensor, other: Tensor, a: Tensor, b: Tensor, bit: Tensor) -> Result:
    return rectify(x) * where(bit, b, 0.0), bit & ~(x <= 0)


FORMULAS = {row.name: row for row in list(globals().values()) if isinstance(row, Formula)}
