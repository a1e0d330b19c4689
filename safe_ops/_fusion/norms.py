"""The mark that ``fuse()`` puts on a norm, and the wrappers of ``forward`` that look for it."""

import importlib
import sys
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _torch as internals
from .._autograd import reader_hooks
from .._ops import marks
from .._ops.forwards import Forward, beside, may_unwrap, set_wrapped
from . import calls, modes
from .calls import FUSED
from .kinds import KINDS


def _with_our_kernels(cls: type[nn.Module], stock: Forward) -> Forward:
    """Its name sorts after that of marks._when_marked, which makes it the outer wrapper."""
    is_compiling, is_marked, run_norm = is_dynamo_compiling, calls.is_marked, calls.run_norm

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not is_marked(self) or len(args) != 1 or kwargs:
            return stock(self, *args, **kwargs)
        out = run_norm(self, args[0])
        return stock(self, args[0]) if out is None else out

    return beside(stock, forward)


def _with_pairs(cls: type[nn.Module], stock: Forward) -> Forward:
    """It is the container that runs a pair as one op, since a user may call its norm alone."""
    if stock.__globals__ is not vars(nn.modules.container):  # Somebody has replaced it.
        return lambda *args, **kwargs: stock(*args, **kwargs)
    is_compiling, try_pair = is_dynamo_compiling, calls.try_pair
    holds_one = calls.holds_a_marked_norm

    def forward(self: Any, input: Any) -> Any:
        if is_compiling() or not holds_one(self):
            return stock(self, input)
        layers, place = list(self), 0
        while place < len(layers):
            out, count = try_pair(layers, place, input)
            input, count = (layers[place](input), 1) if out is None else (out, count)
            place += count
        return input

    return beside(stock, forward)


class Mark:
    """Shared by the fused norms of one class. While it lives, the wrappers are in place."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls, self.kind, self._name = cls, KINDS[cls.__name__], f"Fused{cls.__name__}"
        set_wrapped(cls, _with_our_kernels, True)
        set_wrapped(nn.Sequential, _with_pairs, True)
        reader_hooks.wrap_unpack_hooks(modes.as_counted_now, True)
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
    if not any(alive() for alive in _marks.valuerefs()):
        set_wrapped(nn.Sequential, _with_pairs, False)
        reader_hooks.wrap_unpack_hooks(modes.as_counted_now, False)


def _mark_of(cls: type[nn.Module]) -> Mark:
    return _marks.get(cls) or _marks.setdefault(cls, Mark(cls))


def stored_mark(name: str) -> Mark | None:
    """The mark that a pickle knows by this name."""
    name = name.removeprefix("Fused") if name.startswith("Fused") else ""
    if name not in KINDS:
        return None
    internals.require("fuse")
    return _mark_of(getattr(importlib.import_module(KINDS[name].home), name))


def fuse_layer(layer: nn.Module) -> None:
    """Mark one layer if it is exactly a norm that we cover."""
    cls = type(layer)
    covered = KINDS.get(cls.__name__)
    if covered and getattr(sys.modules.get(covered.home), cls.__name__, None) is cls:
        vars(layer)[FUSED] = _mark_of(cls)
