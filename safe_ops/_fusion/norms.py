"""The mark that ``fuse()`` puts on a norm, and the forward that heeds it."""

import importlib
import sys
import weakref
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch as internals
from .._ops import marks, norm
from .._ops.forwards import Forward, set_wrapped
from . import deferred, lookahead, stock_layers
from .lookahead import Fate, Symbol

FUSED = "_safe_ops_fused"  # Pickles hold this name, and the keys below.
_HOMES = {
    "BatchNorm1d": "torch.nn.modules.batchnorm",
    "BatchNorm2d": "torch.nn.modules.batchnorm",
    "BatchNorm3d": "torch.nn.modules.batchnorm",
    "BatchNormAct2d": "timm.layers.norm_act",
}
_MOST_CALLERS = 4


def _caller_of(forward: FrameType) -> tuple[FrameType, Any] | None:
    """The frame that has called this forward's module, and the module. No hook lies between."""
    frame = forward.f_back
    if frame is None or frame.f_code is not internals.module_call_code():
        return None
    outer = frame.f_back
    if (
        outer is None
        or outer.f_back is None
        or outer.f_code is not internals.outer_module_call_code()
    ):
        return None
    module = lookahead.variables_of(outer)["self"]
    return outer.f_back, module


def _code_of(forward: Any) -> CodeType | None:
    return getattr(forward, "__code__", None)


_SEQUENTIAL = nn.Sequential.forward.__code__


def _fate_in_sequential(frame: FrameType, layer: nn.Module) -> Fate:
    owner = lookahead.variables_of(frame)["self"]
    layers = list(internals.children_table(owner).values())
    places = [place for place, other in enumerate(layers) if other is layer]
    if type(owner).__iter__ is not nn.Sequential.__iter__ or len(places) != 1:
        return Fate.UNKNOWN
    return stock_layers.fate_in_turn(layers[places[0] + 1 :])


def _is_activated(layer: nn.Module, frame: FrameType) -> bool:
    """Whether all that will see this norm's result is a sum, at most, and an activation."""
    fate, value, judge = Fate.PASSED_ON, Symbol.RESULT, stock_layers.StockJudge(layer)
    if type(layer).__name__ == "BatchNormAct2d":
        if internals.has_global_module_hooks():
            return False
        fate = stock_layers.fate_in_turn([layer.drop, layer.act])
    for _ in range(_MOST_CALLERS):
        if fate is not Fate.PASSED_ON or (found := _caller_of(frame)) is None:
            break
        caller, module = found
        # A forward that is no Python function, such as a partial, could do more with the result.
        if _code_of(module.forward) is not frame.f_code:
            break
        if caller.f_code is _SEQUENTIAL:
            fate = _fate_in_sequential(caller, module)
        else:
            fate, value = lookahead.fate_after_call(caller, module, value, judge)
        frame = caller
    return fate is Fate.ACTIVATED


def _with_activation(cls: type[nn.Module], stock: Forward) -> Forward:
    """Its name sorts after that of marks._when_marked, which makes it the outer wrapper."""

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or vars(self).get(FUSED) is None or len(args) != 1:
            return stock(self, *args, **kwargs)
        if (
            type(self) is cls
            and type(args[0]) is Tensor
            and norm.is_served(args[0])
            and internals.are_calls_unwatched()
            and _is_activated(self, sys._getframe())
            and stock_layers.has_own_forward(self)
            and stock_layers.is_unreplaced("batch_norm")
        ):
            return stock(self, deferred.Input(args[0]), **kwargs)
        return stock(self, *args, **kwargs)

    return forward


class Mark:
    """Shared by the fused norms of one class. While it lives, the class heeds it."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self._name = f"Fused{cls.__name__}"
        set_wrapped(cls, _with_activation, True)
        weakref.finalize(self, _unwrap, cls).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return marks.looked_up(self._name)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self


_marks: weakref.WeakValueDictionary[type[nn.Module], Mark] = weakref.WeakValueDictionary()


def _unwrap(cls: type[nn.Module]) -> None:
    if cls not in _marks:
        set_wrapped(cls, _with_activation, False)


def _mark_of(cls: type[nn.Module]) -> Mark:
    return _marks.get(cls) or _marks.setdefault(cls, Mark(cls))


def stored_mark(name: str) -> Mark | None:
    """The mark that a pickle knows by this name."""
    name = name.removeprefix("Fused") if name.startswith("Fused") else ""
    if name not in _HOMES:
        return None
    internals.require("fuse")
    return _mark_of(getattr(importlib.import_module(_HOMES[name]), name))


def fuse_layer(layer: nn.Module) -> None:
    """Mark one layer if it is exactly a norm that we cover."""
    cls = type(layer)
    if getattr(sys.modules.get(_HOMES.get(cls.__name__, "")), cls.__name__, None) is cls:
        vars(layer)[FUSED] = _mark_of(cls)
