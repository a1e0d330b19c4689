"""Wraps the ``forward`` of a stock class, for any number of users and in any order."""

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from .. import _torch as internals
from .._torch import hooks

Forward = Callable[..., Any]
Wrap = Callable[[type[nn.Module], Forward], Forward]

_LIBRARIES = "torch.nn.modules.", "timm.layers.", "torchvision.ops."
# By class: what stood in its own namespace, its wrappers, and the forward that they make.
_wrapped: dict[type[nn.Module], tuple[Forward | None, tuple[Wrap, ...], Forward]] = {}


@functools.cache  # The same function comes back, so Dynamo's guards on it hold again.
def _wrapper(cls: type[nn.Module], wrap: Wrap, inner: Forward) -> Forward:
    # TorchScript follows __wrapped__ to the stock source.
    return functools.update_wrapper(wrap(cls, inner), inner)


def beside(stock: Forward, wrapper: Forward) -> Forward:
    """Move the wrapper to stock's module. It must therefore use no global name of ours.

    Dynamo chooses which functions to compile by their folder, and must choose as for stock's.
    TorchScript reads stock's source, but looks its names up in the wrapper's globals.
    """
    stock = inspect.unwrap(stock)
    folder = os.path.dirname(stock.__code__.co_filename)
    code = wrapper.__code__.replace(co_filename=os.path.join(folder, "<safe_ops>"))
    return types.FunctionType(code, stock.__globals__, closure=wrapper.__closure__)


def _inheriting(cls: type[nn.Module], stock: Forward) -> Forward:
    """For a class with no forward of its own. Its base class may be given another at any time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return super(cls, self).forward(*args, **kwargs)  # type: ignore[misc]

    return beside(stock, forward)


def _inherited(cls: type[nn.Module]) -> Forward:
    for base in cls.__mro__[1:]:
        forward = _wrapped[base][0] if base in _wrapped else vars(base).get("forward")
        if isinstance(forward, types.FunctionType):
            return forward
    raise TypeError(f"{cls.__name__} has no forward")


def set_wrapped(cls: type[nn.Module], wrap: Wrap, wanted: bool) -> None:
    """Add or remove one wrapper."""
    present = vars(cls).get("forward")
    own, wraps, made = _wrapped.pop(cls, (present, (), present))
    if present is not made:  # Somebody else has replaced it since, and theirs is to stay.
        own, wraps = present, ()
    chosen = {*wraps, wrap} if wanted else set(wraps) - {wrap}
    wraps = tuple(sorted(chosen, key=lambda each: each.__name__))  # One set, one function.
    forward = own or _wrapper(cast(Any, cls), _inheriting, _inherited(cls))
    for each in wraps:
        forward = _wrapper(cast(Any, cls), each, forward)
    if wraps:
        _wrapped[cls] = own, wraps, forward
    if wraps or own:
        hooks.LAYER_ATTRIBUTES.install(cls, "forward", forward)
    elif present:
        hooks.LAYER_ATTRIBUTES.install(cls, "forward")


def may_unwrap() -> bool:
    """A mark can be collected at any time, but Dynamo fails if a forward that it has traced goes.

    A wrapper that stays passes each call on.
    """
    return not (torch.compiler.is_compiling() or internals.compile_context())


def unwrapped_forward(cls: type[nn.Module]) -> Forward:
    """The class's forward, without our wrappers."""
    own, _, made = _wrapped.get(cls, (None, (), None))
    return (own or _inherited(cls)) if cls.forward is made else cls.forward


def has_own_forward(layer: nn.Module) -> bool:
    """Whether nobody but this package has replaced the forward that its library defines."""
    home = getattr(unwrapped_forward(type(layer)), "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and "forward" not in vars(layer)


def runs_stocks_forward(layer: nn.Module) -> bool:
    """Whether a call of the layer would run that forward and nothing else, such as a hook."""
    try:
        is_plain = internals.is_plain_call(layer) and not internals.has_global_module_hooks()
    except AttributeError:  # This torch lacks one of those names.
        return False
    return is_plain and has_own_forward(layer)
