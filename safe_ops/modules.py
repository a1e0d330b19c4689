"""The ops, as modules. Pickles name these classes, so they must stay at this path.

Calling a class that has a namesake in ``torch.nn`` gives a layer of that class, marked to run the
``forward`` below. _ops/marks.py says why.
"""

import torch
from torch import Tensor, nn

from ._ops.fx import call_as_stock
from ._ops.marks import StandsForStock
from .functional import (
    dropout,
    hardtanh,
    leaky_relu,
    masked_fill,
    masked_zero,
    relu,
    scatter_onehot,
    threshold,
)
from .norm_modules import SafeBatchNormAct1d, SafeBatchNormAct2d, SafeBatchNormAct3d

__all__ = [
    "SafeBatchNormAct1d",
    "SafeBatchNormAct2d",
    "SafeBatchNormAct3d",
    "SafeDropout",
    "SafeHardtanh",
    "SafeLeakyReLU",
    "SafeMaskedFill",
    "SafeMaskedZero",
    "SafeReLU",
    "SafeReLU6",
    "SafeScatterOneHot",
    "SafeThreshold",
]


class SafeReLU(nn.ReLU, metaclass=StandsForStock):
    """An :class:`torch.nn.ReLU` that saves one bit per element instead of its output.

    >>> y = SafeReLU()(torch.tensor([-1.0, 2.0], requires_grad=True))
    >>> y.mul_(3).sum().backward()
    """

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class SafeLeakyReLU(nn.LeakyReLU, metaclass=StandsForStock):
    """An :class:`torch.nn.LeakyReLU` that saves one bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class SafeHardtanh(nn.Hardtanh, metaclass=StandsForStock):
    """An :class:`torch.nn.Hardtanh` that saves one bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class SafeReLU6(nn.ReLU6, metaclass=StandsForStock):
    """An :class:`torch.nn.ReLU6` that saves one bit per element."""

    forward = SafeHardtanh.forward


class SafeThreshold(nn.Threshold, metaclass=StandsForStock):
    """An :class:`torch.nn.Threshold` that saves one bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return threshold(input, float(self.threshold), float(self.value), self.inplace)


class SafeDropout(nn.Dropout, metaclass=StandsForStock):
    """An :class:`torch.nn.Dropout` that draws as stock does and saves one bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form.
            if isinstance(input, torch.fx.Proxy):
                return call_as_stock(self, nn.modules.dropout.Dropout, input)
        return dropout(input, self.p, self.training, self.inplace)


class SafeMaskedFill(nn.Module):
    """Fills its input with a value where a mask is True. See :func:`masked_fill`.

    >>> SafeMaskedFill(-torch.inf)(torch.ones(2), torch.tensor([True, False]))
    tensor([-inf, 1.])
    """

    __constants__ = ("value", "inplace")

    def __init__(self, value: float, *, inplace: bool = False) -> None:
        super().__init__()
        self.value, self.inplace = float(value), inplace

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return masked_fill(x, mask, self.value, inplace=self.inplace)

    def extra_repr(self) -> str:
        return f"value={self.value}" + ", inplace=True" * self.inplace


class SafeMaskedZero(nn.Module):
    """Zeroes its input where a mask is True. See :func:`masked_zero`.

    >>> SafeMaskedZero()(torch.ones(2), torch.tensor([True, False]))
    tensor([0., 1.])
    """

    __constants__ = ("inplace",)

    def __init__(self, *, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return masked_zero(x, mask, inplace=self.inplace)

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class SafeScatterOneHot(nn.Module):
    """Sets the winners along ``dim`` to 1. See :func:`scatter_onehot`.

    >>> SafeScatterOneHot(hard=True)(torch.tensor([0.25, 0.75]))
    tensor([0., 1.])
    """

    __constants__ = ("dim", "k", "hard", "inplace")
    k = 1  # Pickles before format 4 hold none.

    def __init__(
        self, dim: int = -1, *, k: int = 1, hard: bool = False, inplace: bool = False
    ) -> None:
        super().__init__()
        self.dim, self.k, self.hard, self.inplace = dim, k, hard, inplace

    def forward(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        return scatter_onehot(x, self.dim, index, k=self.k, hard=self.hard, inplace=self.inplace)

    def extra_repr(self) -> str:
        options = [f"{name}=True" for name in ("hard", "inplace") if getattr(self, name)]
        return ", ".join([f"dim={self.dim}", *[f"k={self.k}"] * (self.k != 1), *options])
