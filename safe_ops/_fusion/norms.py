"""The mark that ``fuse()`` puts on a norm, and the forward that heeds it."""

import importlib
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .. import _torch as internals
from .._autograd import reader_hooks
from .._ops import marks, norm
from .._ops.forwards import Forward, set_wrapped
from .._torch.names import find
from . import deferred, lookahead, stock_layers
from .lookahead import Fate

FUSED = "_safe_ops_fused"  # Pickles hold this name, and the keys below.


class _Covered(NamedTuple):
    home: str
    dims: tuple[int, ...]


_COVERED = {
    "BatchNorm1d": _Covered("torch.nn.modules.batchnorm", (2, 3)),
    "BatchNorm2d": _Covered("torch.nn.modules.batchnorm", (4,)),
    "BatchNorm3d": _Covered("torch.nn.modules.batchnorm", (5,)),
    "BatchNormAct2d": _Covered("timm.layers.norm_act", (4,)),
}
_assert = find("torch._assert", None)  # TorchScript looks this up here too, for timm's forward.
_MOST_CALLERS = 4
_STATE = "running_mean", "running_var", "weight", "bias", "num_batches_tracked"


_SEQUENTIAL = nn.Sequential.forward.__code__


def _caller_of(forward: FrameType) -> FrameType | None:
    """The frame that has called this forward's module, if no hook lies between."""
    inner = forward.f_back
    if inner is None or inner.f_code is not internals.module_call_code():
        return None
    outer = inner.f_back
    return outer.f_back if outer and outer.f_code is internals.outer_module_call_code() else None


def _fate_in_sequential(owner: Any, layer: nn.Module) -> Fate:
    layers = list(internals.children_table(owner).values())
    places = [place for place, other in enumerate(layers) if other is layer]
    if type(owner).__iter__ is not nn.Sequential.__iter__ or len(places) != 1:
        return Fate.UNKNOWN
    return stock_layers.fate_in_turn(layers[places[0] + 1 :])


def _is_activated(layer: nn.Module, frame: FrameType) -> bool:
    """Whether the callers of this norm give its result to a sum, at most, and an activation."""
    module: Any = layer
    value, judge = lookahead.RESULT, stock_layers.StockJudge(layer)
    for _ in range(_MOST_CALLERS):
        caller = _caller_of(frame)
        # A forward that is no Python function, such as a partial, could do more with the result.
        if caller is None or getattr(module.forward, "__code__", None) is not frame.f_code:
            return False
        if caller.f_code is _SEQUENTIAL:
            owner = lookahead.variables_of(caller)["self"]
            fate = _fate_in_sequential(owner, module)
        else:
            owner, (fate, value) = None, lookahead.fate_after_call(caller, module, value, judge)
        if fate is not Fate.PASSED_ON:
            return fate is Fate.ACTIVATED
        if owner is None:  # It has returned the result, which matters if it is a forward too.
            if not (call := caller.f_back) or call.f_code is not internals.module_call_code():
                return False
            owner = lookahead.variables_of(call)["self"]
        frame, module = caller, owner
    return False


def _deferred(layer: Any, input: Tensor) -> deferred.Result:
    """What stock's forward does, up to its call of ``F.batch_norm``."""
    mean, var, weight, bias, count = internals.state_of(layer, _STATE)
    training, momentum = layer.training, layer.momentum
    if training and not layer.track_running_stats:
        mean = var = None
    elif training and count is not None:
        count.add_(1)
        momentum = 1.0 / float(count) if momentum is None else momentum
    training = training or (mean is None and var is None)
    return deferred.Result(input, mean, var, weight, bias, training, momentum or 0.0, layer.eps)


def _with_activation(cls: type[nn.Module], stock: Forward) -> Forward:
    """Its name sorts after that of marks._when_marked, which makes it the outer wrapper."""
    dims, has_own = _COVERED[cls.__name__].dims, cls.__name__ == "BatchNormAct2d"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or vars(self).get(FUSED) is None or len(args) != 1 or kwargs:
            return stock(self, *args, **kwargs)
        input = args[0]
        if type(self) is not cls or not norm.is_served(input) or input.dim() not in dims:
            return stock(self, input)
        inside: list[Any] = [self.drop, self.act] if has_own else []
        fate = stock_layers.fate_in_turn(inside)
        if (
            (
                fate is Fate.ACTIVATED
                or (fate is Fate.PASSED_ON and _is_activated(self, sys._getframe()))
            )
            and not (inside and internals.has_global_module_hooks())
            and internals.are_calls_unwatched()
            and stock_layers.has_own_forward(self)
            and stock_layers.is_unreplaced("batch_norm")
        ):
            result = _deferred(self, input)
            return inside[1](result) if inside else result
        return stock(self, input)

    return forward


class Mark:
    """Shared by the fused norms of one class. While it lives, the class heeds it."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self._name = f"Fused{cls.__name__}"
        set_wrapped(cls, _with_activation, True)
        reader_hooks.install()  # A reader may come before the layer's first call.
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
    if name not in _COVERED:
        return None
    internals.require("fuse")
    return _mark_of(getattr(importlib.import_module(_COVERED[name].home), name))


def fuse_layer(layer: nn.Module) -> None:
    """Mark one layer if it is exactly a norm that we cover."""
    cls = type(layer)
    covered = _COVERED.get(cls.__name__)
    if covered and getattr(sys.modules.get(covered.home), cls.__name__, None) is cls:
        vars(layer)[FUSED] = _mark_of(cls)
