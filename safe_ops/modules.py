"""The ops, as modules. Pickles name these classes, so they must stay at this path.

Calling a class that has a namesake in ``torch.nn`` gives a layer of that class, marked to run the
``forward`` below. _ops/marks.py says why.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._ops.fx import call_as_stock
from ._ops.marks import StandsForStock
from ._ops.norm import check_activation
from ._torch.stock import activation_named
from .functional import (
    batch_norm_act,
    dropout,
    hardtanh,
    leaky_relu,
    masked_fill,
    masked_zero,
    relu,
    scatter_onehot,
    threshold,
)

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


class _BatchNormAct(nn.Module):
    """What the three below add to stock's classes."""

    __constants__ = (*nn.BatchNorm2d.__constants__, "activation", "negative_slope")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = "relu",
        negative_slope: float = 0.01,
    ) -> None:
        check_activation(type(self).__name__, activation, negative_slope)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation, self.negative_slope = activation, float(negative_slope)

    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form.
            if isinstance(x, torch.fx.Proxy):
                return _trace_norm(self, x, residual)
        self._check_input_dim(x)
        count = self.num_batches_tracked
        tracks = self.training and self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        if self.momentum is None and tracks and count is not None:
            momentum = 1.0 / (float(count) + 1)
        reads = tracks or not self.training
        out = batch_norm_act(
            x,
            self.running_mean if reads else None,
            self.running_var if reads else None,
            self.weight,
            self.bias,
            self.training or (self.running_mean is None and self.running_var is None),
            momentum,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            residual=residual,
        )
        if tracks and count is not None:  # A call that fails does not count.
            count.add_(1)
        return out

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if sys._getframe(1).f_code is nn.SyncBatchNorm.convert_sync_batchnorm.__code__:
            raise TypeError(
                f"convert_sync_batchnorm() would drop the activation of {type(self).__name__}. "
                "Use a stock batch norm and a separate activation."
            )
        return super().named_children()

    def extra_repr(self) -> str:
        slope = f", negative_slope={self.negative_slope}" * (self.activation == "leaky_relu")
        return f"{super().extra_repr()}, activation={self.activation!r}{slope}"


def _trace_norm(layer: _BatchNormAct, x: Any, residual: Any) -> Tensor:
    stock = next(cls for cls in type(layer).__mro__ if cls.__module__.startswith("torch."))
    out = call_as_stock(layer, stock, x)
    out = out if residual is None else out + residual
    return activation_named(out, layer.activation, layer.negative_slope)


class SafeBatchNormAct1d(_BatchNormAct, nn.BatchNorm1d):  # type: ignore[misc]
    """An :class:`torch.nn.BatchNorm1d` fused with an activation. See :func:`batch_norm_act`."""


class SafeBatchNormAct2d(_BatchNormAct, nn.BatchNorm2d):  # type: ignore[misc]
    """An :class:`torch.nn.BatchNorm2d` fused with an activation. See :func:`batch_norm_act`.

    It is called with ``(x, residual=None)``, and loads a stock batch norm's ``state_dict``.

    >>> layer = SafeBatchNormAct2d(3, activation="silu")
    >>> layer.load_state_dict(nn.BatchNorm2d(3).state_dict())
    <All keys matched successfully>
    >>> layer(torch.randn(2, 3, 4, 4)).mul_(2).sum().backward()
    """


class SafeBatchNormAct3d(_BatchNormAct, nn.BatchNorm3d):  # type: ignore[misc]
    """An :class:`torch.nn.BatchNorm3d` fused with an activation. See :func:`batch_norm_act`."""
