"""The mark that ``fuse()`` puts on a norm, and the wrappers of ``forward`` that look for it."""

import importlib
import inspect
import os
import sys
import weakref
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .. import _torch as internals
from .._autograd import reader_hooks
from .._ops import marks
from .._ops.forwards import Forward, may_unwrap, set_wrapped
from .._torch.names import find
from . import calls
from .calls import FUSED


class _Covered(NamedTuple):
    home: str
    dims: tuple[int, ...]


# Pickles hold these keys.
_COVERED = {
    "BatchNorm1d": _Covered("torch.nn.modules.batchnorm", (2, 3)),
    "BatchNorm2d": _Covered("torch.nn.modules.batchnorm", (4,)),
    "BatchNorm3d": _Covered("torch.nn.modules.batchnorm", (5,)),
    "BatchNormAct2d": _Covered("timm.layers.norm_act", (4,)),
}
_assert = find("torch._assert", None)  # TorchScript looks this up here too, for timm's forward.


def _beside(stock: Forward, wrapper: Forward) -> Forward:
    """Dynamo chooses which functions to compile by their folder, and must choose as for stock's."""
    folder = os.path.dirname(inspect.unwrap(stock).__code__.co_filename)
    wrapper.__code__ = wrapper.__code__.replace(co_filename=os.path.join(folder, "<safe_ops>"))
    return wrapper


def _with_our_kernels(cls: type[nn.Module], stock: Forward) -> Forward:
    """Its name sorts after that of marks._when_marked, which makes it the outer wrapper."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or vars(self).get(FUSED) is None or len(args) != 1 or kwargs:
            return stock(self, *args, **kwargs)
        out = calls.run_norm(self, args[0])
        return stock(self, args[0]) if out is None else out

    return _beside(stock, forward)


def _with_pairs(cls: type[nn.Module], stock: Forward) -> Forward:
    """It is the container that runs a pair as one op, since a user may call its norm alone."""
    if stock.__globals__ is not vars(nn.modules.container):  # Somebody has replaced it.
        return lambda *args, **kwargs: stock(*args, **kwargs)

    def forward(self: Any, input: Any) -> Any:
        if is_dynamo_compiling() or not calls.holds_a_marked_norm(self):
            return stock(self, input)
        layers, place = list(self), 0
        while place < len(layers):
            out, count = calls.try_pair(layers, place, input)
            input, count = (layers[place](input), 1) if out is None else (out, count)
            place += count
        return input

    return _beside(stock, forward)


class Mark:
    """Shared by the fused norms of one class. While it lives, the wrappers are in place."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls, self.dims = cls, _COVERED[cls.__name__].dims
        self.has_activation, self._name = cls.__name__ == "BatchNormAct2d", f"Fused{cls.__name__}"
        set_wrapped(cls, _with_our_kernels, True)
        set_wrapped(nn.Sequential, _with_pairs, True)
        reader_hooks.install()  # A reader may come before the layer's first call.
        weakref.finalize(self, _unwrap, cls).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return marks.looked_up(self._name)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self


_marks: weakref.WeakValueDictionary[type[nn.Module], Mark] = weakref.WeakValueDictionary()


def _unwrap(cls: type[nn.Module]) -> None:
    if not may_unwrap():
        return
    if cls not in _marks:
        set_wrapped(cls, _with_our_kernels, False)
    if not list(_marks.values()):
        set_wrapped(nn.Sequential, _with_pairs, False)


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
