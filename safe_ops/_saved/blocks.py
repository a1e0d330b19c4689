"""What the guards and ``recompute()`` share: a block that can be entered in several ways."""

import abc
import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .. import _torch as internals

ScopeT = TypeVar("ScopeT", bound="Scope")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.started: list[tuple[Scope, Any]] = []


_thread = _Thread()


class Scope(abc.ABC):
    """A context manager and a decorator, which also has ``start()`` and ``stop()``."""

    _is_idle = False  # Dynamo makes instances of its own, without __init__.

    def __init__(self, name: str) -> None:
        self._name, self._is_idle = name, True

    def __del__(self) -> None:
        if self._is_idle:
            warnings.warn(
                f"safe_ops.{self._name}() was never started, and so has done nothing. Write "
                f"`with safe_ops.{self._name}():` around the forward, or call start() on it.",
                RuntimeWarning,
                stacklevel=2,
            )

    @abc.abstractmethod
    def _begin(self) -> Any:
        """Take effect on this thread, and return what _end() will need."""

    @abc.abstractmethod
    def _end(self, token: Any) -> None:
        """Undo one _begin() of this thread, which need not be the latest."""

    @internals.never_compiled
    def start(self: ScopeT) -> ScopeT:
        """Cover all that this thread saves for backward, until :meth:`stop`."""
        self._is_idle = False
        internals.require(self._name)
        _thread.started.append((self, self._begin()))
        return self

    @internals.never_compiled
    def stop(self) -> None:
        """Stop covering new tensors. Those already saved stay covered."""
        if not self._stop_latest():
            raise RuntimeError(f"{self._name}: stop() needs a start() on the same thread")

    def _stop_latest(self) -> bool:
        started = _thread.started
        for place in range(len(started) - 1, -1, -1):
            if started[place][0] is self:
                self._end(started.pop(place)[1])
                return True
        return False

    def __enter__(self: ScopeT) -> ScopeT:
        return self.start()

    @internals.never_compiled
    def __exit__(self, *exception: Any) -> None:
        if not self._stop_latest() and not vars(self).get("_was_reset"):
            self.stop()

    def __call__(self, function: FunctionT) -> FunctionT:
        self._is_idle = False
        lazy = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if not callable(function) or inspect.isclass(function) or any(f(function) for f in lazy):
            raise TypeError(
                f"{self._name} decorates a plain function, not {function!r}. "
                f"Use `with {self._name}():` instead."
            )

        if isinstance(function, nn.Module):
            return _CoveredModel(self, self._name, function)  # type: ignore[return-value]

        @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return guarded  # type: ignore[return-value]


class _CoveredModel:
    """A decorated model, which can only be called."""

    def __init__(self, scope: Scope, name: str, model: nn.Module) -> None:
        self._scope, self._name, self.__wrapped__ = scope, name, model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._scope:
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        name = f"safe_ops.{vars(self).get('_name')}"
        raise AttributeError(
            f"{name}(model) returns a function, which has no {attribute!r}. Keep the model as it "
            f"is, and write `with {name}():` around its forward."
        )


def stop_all() -> None:
    """Stop everything that this thread has started."""
    while _thread.started:
        scope = _thread.started[-1][0]
        vars(scope)["_was_reset"] = True  # It may be inside its own ``with``.
        scope.stop()
