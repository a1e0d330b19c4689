"""Stands between a custom Function's forward and autograd.

``apply`` is often bound at import, so wrapping it would miss calls. But every call makes a ctx and
then looks up ``forward``. Creating the ctx therefore sets a thread-local flag, and the next
look-up of ``forward`` on that thread returns our wrapper.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch as internals
from .._torch import hooks


class OwnFunction(torch.autograd.Function):
    """The base of our own Functions, which recompute nothing and read only what they save."""


def is_ours(node: Any) -> bool:
    return issubclass(internals.function_of(node), OwnFunction)


class Follower:
    """Follows one call that records a gradient."""

    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return forward(*args, **kwargs)

    def finish(self) -> None:
        """The Function has put all that it keeps into its ctx."""


class _Thread(threading.local):
    awaited: tuple[str, Follower] | None = None  # The method whose look-up is next.


_thread = _Thread()


class _Method(staticmethod):  # type: ignore[type-arg]
    """To every look-up but the flagged one, this is the method that it replaced."""

    name: str
    original: Any

    @internals.never_compiled
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        method = self.original.__get__(instance, owner)
        if _thread.awaited is None:
            return method
        name, follower = _thread.awaited
        if name != self.name or owner is not internals.function_of(follower.ctx):
            return method
        _thread.awaited = None
        return functools.partial(_forward if name == "forward" else _set_up, follower, method)

    def __reduce__(self) -> tuple[Any, ...]:  # cloudpickle takes a script's classes apart.
        return type(self.original), (self.__func__,)


@internals.never_compiled
def follow(follower: Follower, name: str = "forward") -> bool:
    """Say whether the Function defines this method, which then runs through the follower."""
    cls = internals.function_of(follower.ctx)
    if not issubclass(cls, torch.autograd.Function):
        return False
    for base in cls.__mro__[: cls.__mro__.index(torch.autograd.Function)]:
        if name in vars(base):
            found = vars(base)[name]
            if not isinstance(found, _Method):
                is_bound = isinstance(found, classmethod)
                original = found if is_bound else staticmethod(getattr(base, name))
                method = _Method(original.__func__)
                method.name, method.original = name, original
                hooks.FUNCTION_METHODS.install(base, name, method)
            _thread.awaited = name, follower
            return True
    return False


@internals.never_compiled
def _finish(follower: Follower) -> None:
    with internals.without_torch_function():
        follower.finish()


def _forward(follower: Follower, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not any(follower.ctx.needs_input_grad):
        return forward(*args, **kwargs)
    outputs = follower.run(forward, args, kwargs)
    if not follow(follower, "setup_context"):
        _finish(follower)
    return outputs


@internals.never_compiled
def _set_up(follower: Follower, set_up: Callable[..., Any], /, *args: Any) -> Any:
    result = set_up(*args)
    _finish(follower)
    return result


for _caller in (_forward, Follower.run):  # After a graph break, Dynamo compiles the forward itself.
    internals.never_compiled(_caller, nor_its_callees=False)
