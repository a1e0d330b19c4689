"""What the lookahead may rely on: PyTorch's own layers and functions, as PyTorch wrote them."""

import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torch as internals
from .. import functional
from .._ops.forwards import has_own_forward
from .._torch import stock
from .lookahead import UNKNOWN, Fate

_LAYERS = nn.modules.activation
# Each activation, with the function that its forward looks up in torch.nn.functional.
_ACTIVATIONS = {
    _LAYERS.ReLU: "relu",
    _LAYERS.ReLU6: "hardtanh",
    _LAYERS.LeakyReLU: "leaky_relu",
    _LAYERS.SiLU: "silu",
    _LAYERS.Hardswish: "hardswish",
}
_FUNCTIONS = (
    *(stock.functional_relu, stock.relu6, stock.leaky_relu, stock.silu, stock.hardswish),
    *(functional.relu, functional.relu6, functional.leaky_relu),
    stock.rectify,
    stock.rectify_,
)
_FUNCTION_IDS = frozenset(map(id, _FUNCTIONS))
# These read their input and their own state, draw no random numbers, and return a tensor.
_HARMLESS = {
    nn.Identity,
    *(getattr(nn, f"{name}{d}d") for name in ("Conv", "BatchNorm", "AvgPool") for d in "123"),
}


def is_unreplaced(name: str) -> bool:
    """Whether this function of ``torch.nn.functional`` is stock's, or one of ours."""
    home = getattr(getattr(F, name), "__globals__", None)
    return home is vars(F) or home is vars(functional)


def _is_plain(layer: nn.Module) -> bool:
    return internals.is_plain_call(layer) and has_own_forward(layer)


def fate_in_turn(layers: list[Any]) -> Fate:
    """What becomes of a tensor that goes through these layers, one after another."""
    for layer in layers:
        kind = type(layer)
        if kind in _ACTIVATIONS and _is_plain(layer) and is_unreplaced(_ACTIVATIONS[kind]):
            return Fate.ACTIVATED
        if kind is not nn.Identity or not _is_plain(layer):
            return Fate.UNKNOWN
    return Fate.PASSED_ON


class StockJudge:
    """A ``lookahead.Judge`` for the result of one norm."""

    def __init__(self, norm: nn.Module) -> None:
        self._norm = norm

    def attribute(self, owner: Any, name: str) -> Any:
        kind: Any = type(owner)
        if kind is types.ModuleType:
            return vars(owner).get(name, UNKNOWN)
        if not issubclass(kind, nn.Module) or kind.__getattribute__ is not object.__getattribute__:
            return UNKNOWN
        if hasattr(kind, name):  # It may be a property.
            return UNKNOWN
        if name in vars(owner):
            return vars(owner)[name]
        if kind.__getattr__ is not nn.Module.__getattr__:
            return UNKNOWN
        return internals.children_table(owner).get(name, UNKNOWN)

    def fate_in(self, callee: Any) -> Fate:
        return Fate.ACTIVATED if id(callee) in _FUNCTION_IDS else fate_in_turn([callee])

    def is_harmless(self, callee: Any) -> bool:
        if type(callee) is nn.Sequential:
            return _is_plain(callee) and all(map(self.is_harmless, callee))
        return type(callee) in _HARMLESS and callee is not self._norm and _is_plain(callee)

    def is_tensor(self, value: Any) -> bool:
        return type(value) is Tensor or type(value) is torch.nn.Parameter
