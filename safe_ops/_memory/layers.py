"""How each kind of layer runs once it is converted.

Each lean form is also a class: stock's, with another ``forward``. Pickles of format 1 hold
layers of those classes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .. import _torch_internals as internals
from .. import modules
from .._ops import draws
from .._ops.affine import AffineOps, without_input
from .._ops.attempts import try_max_pool1d, try_max_pool2d
from .._ops.forwards import Forward
from .._ops.fx import call_as_stock
from .._ops.marks import MARK, StandsForConverted
from .._ops.routing import Route, route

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


def _weighted(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    # Reading layer.weight could run a parametrization. This only saves a trained layer time.
    weight = internals.state_tables(layer)[0].get("weight")
    if weight is not None and weight.requires_grad:
        return None
    if not torch.is_grad_enabled() or route(input) is not Route.EAGER:
        return None
    with AffineOps():
        return stock()


_ATTEMPTS: dict[type[nn.Module], Attempt] = {
    getattr(nn, f"{name}{dims}d"): attempt
    for names, most, attempt in (
        (["MaxPool"], 2, _max_pool),
        (["AvgPool", "AdaptiveAvgPool", "ReflectionPad"], 3, _linear),
        (["Conv", "ConvTranspose", "BatchNorm"], 3, _weighted),
    )
    for name in names
    for dims in range(1, most + 1)
}


def _run_lean(
    attempt: Attempt, stock: Forward, layer: Any, input: Any, *args: Any, **kwargs: Any
) -> Any:
    def run_stock() -> Tensor:
        return stock(layer, input, *args, **kwargs)

    if torch.compiler.is_dynamo_compiling():  # A compiler plans memory itself.
        return run_stock()
    out = attempt(layer, input, run_stock)
    return run_stock() if out is None else out


def _lean_class(stock: type[nn.Module], attempt: Attempt) -> type[nn.Module]:
    stock_forward = stock.forward

    @functools.wraps(stock_forward)  # TorchScript follows this to the stock source.
    def forward(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, torch.fx.Proxy):
            return call_as_stock(self, stock, input, *args, **kwargs)
        return _run_lean(attempt, stock_forward, self, input, *args, **kwargs)

    members = {"forward": forward, "__module__": "safe_ops._neighbours"}
    return StandsForConverted(f"Safe{stock.__name__}", (stock,), members)  # type: ignore[return-value]


_MODULES = [getattr(modules, name) for name in modules.__all__]
# The Safe class of each stock class that can be converted.
SAFE: dict[type[nn.Module], type[nn.Module]] = {
    **{safe.__base__: safe for safe in _MODULES if safe.__base__ is not nn.Module},
    **{stock: _lean_class(stock, attempt) for stock, attempt in _ATTEMPTS.items()},
}


def when_marked(cls: type[nn.Module], stock: Forward) -> Forward:
    """The forward of a class that has converted layers.

    It is the class's and not the layer's, so that a replica or a shallow copy, which shares
    the layer's attributes, still runs with its own weights.
    """
    attempt, safe = _ATTEMPTS.get(cls), SAFE[cls].forward

    def forward(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, MARK, None) is None or isinstance(input, torch.fx.Proxy):
            return stock(self, input, *args, **kwargs)
        if cls is nn.Dropout and not draws.is_faster(input, self.inplace):
            return stock(self, input, *args, **kwargs)
        if attempt is None:
            return safe(self, input, *args, **kwargs)
        return _run_lean(attempt, stock, self, input, *args, **kwargs)

    return forward
