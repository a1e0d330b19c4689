"""How each kind of layer runs once it is converted.

Each lean form is a class beside the public Safe ones. Pickles of format 1 name those classes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch as internals
from .. import modules  # noqa: F401  Its classes are convertible too.
from .._ops.affine import AffineOps
from .._ops.forwards import Forward
from .._ops.marks import SAFE, StandsForStock
from .._ops.pooling import try_max_pool1d, try_max_pool2d
from .._ops.routing import Route, route

# Given the layer, its input and the stock call, returns None where that call should run.
Attempt = Callable[[Any, Tensor, Callable[[], Tensor]], Tensor | None]


def _max_pool(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    if layer.return_indices:
        return None
    pool = try_max_pool1d if isinstance(layer, nn.modules.pooling.MaxPool1d) else try_max_pool2d
    return pool(
        input, layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    )


def _linear(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    if not torch.is_grad_enabled() or route(input) is not Route.EAGER:
        return None
    return AffineOps().run(stock)


def _weighted(layer: Any, input: Tensor, stock: Callable[[], Tensor]) -> Tensor | None:
    # Reading layer.weight could run a parametrization. This only saves a trained layer time.
    weight = internals.state_tables(layer)[0].get("weight")
    return None if weight is not None and weight.requires_grad else _linear(layer, input, stock)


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


def _lean(attempt: Attempt) -> Forward:
    def run_lean(stock: Forward, layer: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        def run_stock() -> Tensor:
            return stock(layer, input, *args, **kwargs)

        if torch.compiler.is_dynamo_compiling():  # A compiler plans memory itself.
            return run_stock()
        out = attempt(layer, input, run_stock)
        return run_stock() if out is None else out

    return run_lean


for _stock, _attempt in _ATTEMPTS.items():
    _members = {"run_lean": staticmethod(_lean(_attempt)), "__module__": "safe_ops._neighbours"}
    StandsForStock(f"Safe{_stock.__name__}", (_stock,), _members)

CONVERTIBLE = tuple(SAFE)
