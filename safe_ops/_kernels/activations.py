"""The activations that can follow a fused norm, and how PyTorch spells each.

csrc/kernels/formulas.h has a functor of the same name for each row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch import stock
from .formulas import FORMULAS


class Row(NamedTuple):
    op: str  # In torch.nn.functional, and in ATen.
    layers: tuple[type[nn.Module], ...]
    # The op's arguments, which a layer has as attributes. These are the formula's a and b,
    constants: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}  # and these must have the values that are given here.


_LAYERS = nn.modules.activation  # Users may assign ours to the names in torch.nn.
ACTIVATIONS = {
    "relu": Row("relu", (_LAYERS.ReLU,)),
    "leaky_relu": Row("leaky_relu", (_LAYERS.LeakyReLU,), ("negative_slope",)),
    "hardtanh": Row("hardtanh", (_LAYERS.ReLU6, _LAYERS.Hardtanh), ("min_val", "max_val")),
    "threshold": Row("threshold", (_LAYERS.Threshold,), ("threshold", "value")),
    "silu": Row("silu", (_LAYERS.SiLU,)),
    "hardswish": Row("hardswish", (_LAYERS.Hardswish,)),
    "gelu": Row("gelu", (_LAYERS.GELU,), options={"approximate": "none"}),
    "gelu_tanh": Row("gelu", (_LAYERS.GELU,), options={"approximate": "tanh"}),
    "mish": Row("mish", (_LAYERS.Mish,)),
}
OP_OF_LAYER = {layer: row.op for row in ACTIVATIONS.values() for layer in row.layers}
# What the public functions take as their ``activation``.
NAMES = (None, "relu6", *(name for name, row in ACTIVATIONS.items() if len(row.constants) < 2))
_LARGEST = 65504  # Stock judges a constant that not every type can hold.


class Activation(NamedTuple):
    """One call. The formula ``copy`` stands for no activation."""

    formula: str = "copy"
    a: float = 0.0
    b: float = 0.0
    inplace: bool = False  # Whether the call that this stands for works in place.

    def is_smooth(self) -> bool:
        """Whether its slope takes more than two values, so that no mask can hold it."""
        return self.formula not in FORMULAS

    def arguments(self) -> dict[str, Any]:
        row, values = ACTIVATIONS[self.formula], (self.a, self.b)
        return {**{name: values[i] for i, name in enumerate(row.constants)}, **row.options}

    def stock(self, input: Tensor) -> Tensor:
        if self.formula == "copy":
            return input
        return getattr(stock, ACTIVATIONS[self.formula].op)(input, **self.arguments())


NO_ACTIVATION = Activation()


def named(name: str | None, negative_slope: float) -> Activation:
    if name is None or name == "relu6":
        return Activation("hardtanh", 0.0, 6.0) if name else NO_ACTIVATION
    return Activation(name, negative_slope if ACTIVATIONS[name].constants else 0.0)


def recognise(op: str | None, arguments: Mapping[str, Any]) -> Activation | None:
    """The activation that this op is with these arguments, if the kernels have it."""
    for formula, row in ACTIVATIONS.items():
        if row.op == op and all(arguments.get(key) == row.options[key] for key in row.options):
            constants: list[Any] = [*map(arguments.get, row.constants), 0.0, 0.0]
            a, b = constants[:2]
            if all(type(c) in (int, float) and abs(c) <= _LARGEST for c in (a, b)) and (
                formula != "hardtanh" or a <= b
            ):
                return Activation(formula, a, b, bool(arguments.get("inplace")))
    return None
