"""A stand-in for a batch norm's result, which puts the norm off until its activation is called.

It is handed only to code that the lookahead has read. Should anything else get it all the same, it
runs stock's norm and behaves as the result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._ops import node
from .._torch import stock

_SUMS = (Tensor.add, Tensor.__add__)


def _activation(func: Any, options: dict[str, Any]) -> tuple[str, Any] | None:
    """The name and the slope. Stock's functions pass on all their options by keyword."""
    if func is stock.functional_relu or func is stock.rectify or func is stock.rectify_:
        return "relu", 0
    if func is stock.hardtanh:
        return ("relu6", 0) if (options["min_val"], options["max_val"]) == (0, 6) else None
    if func is stock.leaky_relu:
        return "leaky_relu", options["negative_slope"]
    if func is stock.relu6 or func is stock.silu or func is stock.hardswish:
        return func.__name__, 0
    return None


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_real, value))
    return value.tensor() if type(value) is Result else value


class Result:
    """It is made from the arguments of ``F.batch_norm``, and a residual may be added to it."""

    def __init__(self, *call: Any) -> None:
        self._call: Any = call
        self._residual: Tensor | None = None
        self._made: Tensor | None = None
        self._records = torch.is_grad_enabled()

    def _take_call(self) -> Any:
        call, self._call = self._call, None
        if call is None or torch.is_grad_enabled() != self._records:
            raise RuntimeError(
                "safe_ops.fuse(): the result of a batch norm has gone to code that was not "
                "foreseen. Pass the norm's name in exclude=, and please report this."
            )
        return call

    def tensor(self) -> Tensor:
        if self._made is None:
            self._made = F.batch_norm(*self._take_call())
            if self._residual is not None:
                self._made, self._residual = self._made.add_(self._residual), None
        return self._made

    def takes(self, other: Any) -> bool:
        if self._call is None or self._residual is not None or not isinstance(other, Tensor):
            return False
        input = self._call[0]
        is_alike = (other.shape, other.dtype, other.device) == (
            input.shape,
            input.dtype,
            input.device,
        )
        if is_alike and other.stride() == input.stride():  # Or the sum's layout could differ.
            self._residual = other
        return self._residual is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    def __add__(self, other: Any) -> Any:
        return self if self.takes(other) else self.tensor() + other

    def __iadd__(self, other: Any) -> Any:
        return self if self.takes(other) else self.tensor().add_(other)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self = args[0] if len(args) == 1 else None
        if type(self) is cls and self._call and (found := _activation(func, kwargs or {})):
            call = self._take_call()
            out = node.ops.batch_norm(
                *call, *found, self._residual, bool(kwargs and kwargs.get("inplace"))
            )
            if out is not None:
                self._residual = None
                return out
            self._call = call
        elif func in _SUMS and not kwargs and type(args[1]) is cls and args[1].takes(args[0]):
            return args[1]
        return func(*_real(args), **{key: _real(value) for key, value in (kwargs or {}).items()})
