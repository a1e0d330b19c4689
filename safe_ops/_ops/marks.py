"""How a layer becomes safe: it keeps its stock type, and carries a mark.

Many libraries look a layer up by its exact type, and pass over a subclass in silence. So both
``convert()`` and a call such as ``SafeReLU()`` give a layer of the stock class. While any layer of
a class has the mark, the class's ``forward`` is wrapped to look for it. A ``forward`` on the layer
would be shared by its replicas, which would then use the wrong weights.
"""

import abc
import functools
import importlib.util
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .._autograd import reader_hooks
from .._torch import hooks
from . import draws
from .forwards import Forward, may_unwrap, set_wrapped

# The attributes of a marked layer. Pickles hold these names.
MARK = "_safe_ops_converted"
CHOSEN = "_safe_ops_chosen"  # True if the user asked for a Safe class, which revert() respects.

_assign = hooks.LAYER_ATTRIBUTES.install  # With no value, it deletes.

# The Safe class of each stock class that can be marked.
SAFE: dict[type[nn.Module], Any] = {}


def _namesake(cls: type) -> Any:
    """The stock class that one of ours stands for, or None for a user's subclass."""
    return None if any(isinstance(base, StandsForStock) for base in cls.__bases__) else cls.__base__


def _is_monkeypatched(cls: type) -> bool:
    """Whether the user has written ``nn.ReLU = SafeReLU``, or the like."""
    return (stock := _namesake(cls)) is not None and getattr(nn, stock.__name__) is cls


class StandsForStock(abc.ABCMeta):
    """The metaclass of a Safe class. A user's subclass of one behaves as any class does."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if stock := _namesake(cls):
            SAFE[stock] = cls

            def __setstate__(layer: nn.Module, state: dict[str, Any]) -> None:
                super(cls, layer).__setstate__(state)  # type: ignore[arg-type]
                if type(layer) is cls:  # Older pickles name this class. Format 1 marks with True.
                    layer.__class__ = stock
                    mark(layer, is_chosen=state.get(MARK) is not True)

            cls.__setstate__ = __setstate__

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if stock := _namesake(cls):
            return mark(stock(*args, **kwargs), is_chosen=True)
        return super().__call__(*args, **kwargs)

    @property
    def __signature__(cls) -> inspect.Signature:
        """Otherwise ``inspect`` would give that of the method above."""
        return inspect.signature(functools.partial(cls.__init__, None))  # type: ignore[misc]

    def __instancecheck__(cls, instance: Any) -> bool:
        safe = getattr(getattr(instance, "__dict__", {}).get(MARK), "safe", None)
        return safe is cls or cls.__subclasscheck__(instance.__class__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if _is_monkeypatched(cls):  # Code that names nn.ReLU means every ReLU.
            return issubclass(subclass, _namesake(cls))
        # ABCMeta's cache goes by equality, and so would mix up a class and its namesake.
        return type.__subclasscheck__(cls, subclass)

    # After ``nn.ReLU = SafeReLU``, a library that is imported later fills its tables with ours.

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is not None and _namesake(cls) is other)

    def __hash__(cls) -> int:
        return type.__hash__(_namesake(cls) or cls)


def _when_marked(cls: type[nn.Module], stock: Forward) -> Forward:
    """A lean class has ``run_lean``, which takes stock's forward. Any other has a ``forward``."""
    safe, lean = SAFE[cls].forward, getattr(SAFE[cls], "run_lean", None)
    is_dropout = cls.__name__ == "Dropout"

    def forward(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, MARK, None) is None or isinstance(input, torch.fx.Proxy):
            return stock(self, input, *args, **kwargs)
        if is_dropout and not (draws.is_faster(input, self.inplace) or hasattr(self, CHOSEN)):
            return stock(self, input, *args, **kwargs)
        if lean is None:
            return safe(self, input, *args, **kwargs)
        return lean(stock, self, input, *args, **kwargs)

    return forward


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def looked_up(name: str) -> tuple[Any, ...]:
    """How to pickle a mark: as that name in ``safe_ops._neighbours``.

    It is None where this package is absent. The layer then loads as stock's, which keeps a graph
    that torch.fx has traced free of us.
    """
    package = _Call(getattr, _Call(importlib.util.find_spec, "safe_ops"), "name", "builtins")
    names = _Call(getattr, _Call(importlib.import_module, package), "_neighbours", None)
    return getattr, (names, name, None)


class Mark:
    """Shared by the marked layers of one class. While it lives, the class heeds it."""

    def __init__(self, stock: type[nn.Module]) -> None:
        self.stock, self.safe = stock, SAFE[stock]

        def __repr__(layer: nn.Module) -> str:
            is_chosen = type(layer) is stock and CHOSEN in vars(layer) and vars(layer).get(MARK)
            return "Safe" * bool(is_chosen) + super(stock, layer).__repr__()

        _assign(stock, MARK, None)  # Or each unmarked layer would pay for a failed look-up.
        if "__repr__" not in vars(stock):
            _own_reprs.add(__repr__)
            _assign(stock, "__repr__", __repr__)
        set_wrapped(stock, _when_marked, True)
        reader_hooks.install()  # A reader may come before the layer's first call.
        weakref.finalize(self, _unwrap, stock).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return looked_up(self.stock.__name__)

    def __deepcopy__(self, memo: Any) -> "Mark":
        return self


_marks: weakref.WeakValueDictionary[type[nn.Module], Mark] = weakref.WeakValueDictionary()
_own_reprs: weakref.WeakSet[Any] = weakref.WeakSet()


def _unwrap(stock: type[nn.Module]) -> None:
    if stock not in _marks and may_unwrap():
        set_wrapped(stock, _when_marked, False)
        if MARK in vars(stock):
            _assign(stock, MARK)
        if vars(stock).get("__repr__") in _own_reprs:
            _assign(stock, "__repr__")


def mark_of(stock: type[nn.Module]) -> Mark:
    return _marks.get(stock) or _marks.setdefault(stock, Mark(stock))


def mark(layer: nn.Module, *, is_chosen: bool = False) -> nn.Module:
    vars(layer)[MARK] = mark_of(type(layer))
    if is_chosen:
        vars(layer)[CHOSEN] = True
    return layer
