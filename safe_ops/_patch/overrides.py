"""What each name that ``patch()`` takes overrides in the dispatcher, and with what."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .. import functional
from .._ops import draws
from .._ops.affine import is_affine_batch_norm, is_affine_convolution, without_input
from .._ops.attempts import try_max_pool1d, try_max_pool2d
from .._ops.routing import takes_from_stock

aten = torch.ops.aten
Kernel = Callable[..., Any]


def _relu(inplace: bool, input: Tensor) -> Tensor | None:
    return functional.relu(input, inplace) if takes_from_stock(input, inplace) else None


def _leaky_relu(inplace: bool, input: Tensor, slope: float = 0.01) -> Tensor | None:
    return (
        functional.leaky_relu(input, slope, inplace)
        if takes_from_stock(input, inplace, slope)
        else None
    )


def _hardtanh(inplace: bool, input: Tensor, low: float = -1, high: float = 1) -> Tensor | None:
    if takes_from_stock(input, inplace, low, high) and low <= high:
        return functional.hardtanh(input, low, high, inplace)
    return None


def _relu6(inplace: bool, input: Tensor, *bounds: float) -> Tensor | None:
    return _hardtanh(inplace, input, *bounds) if bounds == (0, 6) else None


def _threshold(inplace: bool, input: Tensor, threshold: float, value: float) -> Tensor | None:
    if takes_from_stock(input, inplace, threshold, value):
        return functional.threshold(input, threshold, value, inplace)
    return None


def _drop(inplace: bool, input: Tensor, p: float, training: bool) -> Tensor | None:
    if not draws.is_faster(input, inplace):
        return None
    if takes_from_stock(input, inplace) and draws.is_covered(input, p, training):
        return functional.dropout(input, p, training, inplace)
    return None


@internals.never_compiled
def intercept(input: Tensor, formula: str, slope: float, inplace: bool) -> Tensor | None:
    """The call that the C++ override's own node declined."""
    return _relu(inplace, input) if formula == "relu" else _leaky_relu(inplace, input, slope)


def _or_stock(op: Any, attempt: Callable[..., Tensor | None], *leading: Any) -> dict[Any, Kernel]:
    def kernel(keys: Any, *args: Any) -> Tensor:
        out = attempt(*leading, *args)
        return internals.redispatch_to_stock(op, keys, *args) if out is None else out

    return {op: internals.never_compiled(kernel)}


def _both_ways(name: str, attempt: Callable[..., Tensor | None]) -> dict[Any, Kernel]:
    out_of_place, in_place = (getattr(aten, name + end).default for end in ("", "_"))
    return _or_stock(out_of_place, attempt, False) | _or_stock(in_place, attempt, True)


def _affine(*names: str, when: Callable[..., bool] = lambda *_: True) -> dict[Any, Kernel]:
    def kernel_for(op: Any) -> Kernel:
        def kernel(keys: Any, *args: Any) -> Tensor:
            def stock() -> Tensor:
                return internals.redispatch_to_stock(op, keys, *args)

            tensors = [argument for argument in args if isinstance(argument, Tensor)]
            return without_input(stock, *tensors) if when(*args) else stock()

        return internals.never_compiled(kernel)

    return {op: kernel_for(op) for op in (getattr(aten, name).default for name in names)}


OVERRIDES: dict[str, dict[Any, Kernel]] = {
    "relu": _both_ways("relu", _relu),
    "leaky_relu": _both_ways("leaky_relu", _leaky_relu),
    "relu6": _both_ways("hardtanh", _relu6),
    "hardtanh": _both_ways("hardtanh", _hardtanh),
    "threshold": _both_ways("threshold", _threshold),
    "dropout": _both_ways("dropout", _drop),
    "max_pool": _or_stock(aten.max_pool1d.default, try_max_pool1d)
    | _or_stock(aten.max_pool2d.default, try_max_pool2d),
    "avg_pool": _affine("avg_pool2d", "avg_pool3d", *internals.ADAPTIVE_AVERAGE_POOLS),
    "reflection_pad": _affine("reflection_pad1d", "reflection_pad2d", "reflection_pad3d"),
    "conv": _affine("convolution", when=is_affine_convolution),
    "batch_norm": _affine("batch_norm", when=is_affine_batch_norm),
}
