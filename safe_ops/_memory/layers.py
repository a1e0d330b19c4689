"""The lean layers that ``convert()`` swaps in.

Each is its stock class with another ``forward``, and has no state of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .._ops.affine import is_frozen, without_input
from .._ops.fx import call_as_stock
from .._ops.pooling import try_max_pool1d, try_max_pool2d

# Given the layer, its input and the stock call, returns None where that call should run.
Attempt = Callable[[Any, Tensor, Callable[[], Tensor]], Tensor | None]


def _max_pool(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    if layer.return_indices:
        return None
    pool = try_max_pool1d if isinstance(layer, nn.MaxPool1d) else try_max_pool2d
    return pool(
        input, layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    )


def _linear(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor:
    return without_input(stock, input)


def _conv(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    if not is_frozen(layer.weight):
        return None
    return without_input(stock, input, layer.weight, layer.bias)


def _batch_norm(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    constants = layer.weight, layer.running_mean, layer.running_var
    if layer.training or layer.running_mean is None or not is_frozen(*constants):
        return None
    return without_input(stock, input, *constants, layer.bias)


LEAN: dict[type[nn.Module], type[nn.Module]] = {}


def _lean(stock: type[nn.Module], attempt: Attempt) -> type[nn.Module]:
    @functools.wraps(stock.forward)  # TorchScript follows this to the stock source.
    def forward(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        def run_stock() -> Tensor:
            return stock.forward(self, input, *args, **kwargs)

        if torch.compiler.is_dynamo_compiling():  # A compiler plans memory itself.
            return run_stock()
        if isinstance(input, torch.fx.Proxy):
            return call_as_stock(self, stock, input, *args, **kwargs)
        out = attempt(self, input, run_stock)
        return run_stock() if out is None else out

    members = {"forward": forward, "__module__": "safe_ops._neighbours"}
    LEAN[stock] = type(f"Safe{stock.__name__}", (stock,), members)
    return LEAN[stock]


SafeMaxPool1d = _lean(nn.MaxPool1d, _max_pool)
SafeMaxPool2d = _lean(nn.MaxPool2d, _max_pool)
SafeAvgPool1d = _lean(nn.AvgPool1d, _linear)
SafeAvgPool2d = _lean(nn.AvgPool2d, _linear)
SafeAvgPool3d = _lean(nn.AvgPool3d, _linear)
SafeAdaptiveAvgPool1d = _lean(nn.AdaptiveAvgPool1d, _linear)
SafeAdaptiveAvgPool2d = _lean(nn.AdaptiveAvgPool2d, _linear)
SafeAdaptiveAvgPool3d = _lean(nn.AdaptiveAvgPool3d, _linear)
SafeReflectionPad1d = _lean(nn.ReflectionPad1d, _linear)
SafeReflectionPad2d = _lean(nn.ReflectionPad2d, _linear)
SafeReflectionPad3d = _lean(nn.ReflectionPad3d, _linear)
SafeConv1d = _lean(nn.Conv1d, _conv)
SafeConv2d = _lean(nn.Conv2d, _conv)
SafeConv3d = _lean(nn.Conv3d, _conv)
SafeConvTranspose1d = _lean(nn.ConvTranspose1d, _conv)
SafeConvTranspose2d = _lean(nn.ConvTranspose2d, _conv)
SafeConvTranspose3d = _lean(nn.ConvTranspose3d, _conv)
SafeBatchNorm1d = _lean(nn.BatchNorm1d, _batch_norm)
SafeBatchNorm2d = _lean(nn.BatchNorm2d, _batch_norm)
SafeBatchNorm3d = _lean(nn.BatchNorm3d, _batch_norm)
