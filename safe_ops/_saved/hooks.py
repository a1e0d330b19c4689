"""Puts a guard's hooks on the stack, and keeps them in play under other hooks.

Only the innermost saved-tensor hooks run. So where a guard and foreign hooks, such as
checkpoint's, meet in either order, one pair is pushed that runs both.
"""

import abc
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .. import _torch_internals as internals
from .._torch_internals import Hooks
from . import records

GuardT = TypeVar("GuardT", bound="Guard")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Policy(abc.ABC):
    """What a guard does with saved tensors. Graphs hold it, so it outlives the block."""

    def __init__(self) -> None:
        self._ledger: Any = None

    @property
    def ledger(self) -> Any:
        """The barrier's account of this guard, or None where there is no barrier."""
        if self._ledger is None and (barrier := records.barrier()):
            self._ledger = barrier.Ledger()
        return self._ledger

    @abc.abstractmethod
    def hooks(self) -> Hooks:
        """A new pair of hooks that keep each tensor themselves."""

    @abc.abstractmethod
    def hooks_over(self, foreign: Hooks) -> Hooks:
        """A new pair that leaves the keeping to foreign hooks, and watches."""

    def spare(self, packed: Any) -> None:  # noqa: B027
        """One of our in-place ops is about to overwrite this, as it is entitled to."""

    def enter(self) -> None:  # noqa: B027
        """Start whatever else must be active inside a block, on this thread."""

    def exit(self) -> None:  # noqa: B027
        """Undo the latest enter() of this thread."""


class _Pair(NamedTuple):
    policy: Policy
    foreign: Hooks | None


# Our hooks, by their unpack function.
_pairs: weakref.WeakKeyDictionary[Any, _Pair] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_active = 0


def _ours(unpack: Any) -> _Pair | None:
    try:
        return _pairs.get(unpack)
    except TypeError:  # Not every callable can be weakly referenced.
        return None


def _push(policy: Policy, foreign: Hooks | None) -> Hooks:
    if foreign is None:
        pack, unpack = policy.hooks()
    else:
        pack, unpack = policy.hooks_over(foreign)
        # checkpoint marks its hook with attributes, and later reads them off the stack.
        if inspect.isfunction(foreign[0]):
            pack.__dict__ = foreign[0].__dict__
    _pairs[unpack] = _Pair(policy, foreign)
    internals.push_hooks(pack, unpack)
    return pack, unpack


@internals.never_compiled
def _push_foreign(pack: Any, unpack: Any) -> None:
    top = internals.top_hooks()
    guarded = _ours(top[1]) if top else None
    if guarded is None or _ours(unpack):
        internals.push_hooks(pack, unpack)
    else:
        _push(guarded.policy, (pack, unpack))


def _count_active(change: int) -> None:
    global _active
    with _lock:
        _active += change
        internals.route_hook_pushes(_push_foreign if _active else internals.push_hooks)
        if barrier := records.barrier():
            barrier.take_shortcuts(_active > 0)


def claim(slot: Any) -> bool:
    """Say whether a guard hooked this slot, and so sees to the copy itself."""
    pair = _ours(slot.unpack_hook)
    if pair is None or pair.foreign is not None:
        return False
    pair.policy.spare(slot.data)
    return True


class Guard:
    """A context manager and a decorator, which also has ``start()`` and ``stop()``."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name, self._policy = name, policy
        self._blocks: dict[int, list[Hooks]] = {}

    @internals.never_compiled
    def start(self: GuardT) -> GuardT:
        """Guard all that this thread saves for backward, until :meth:`stop`."""
        records.barrier()  # This can fail, so it comes before anything is changed.
        top = internals.top_hooks()
        outer = _ours(top[1]) if top else None
        hooks = _push(self._policy, outer.foreign if outer else top)
        self._blocks.setdefault(threading.get_ident(), []).append(hooks)
        _count_active(+1)
        self._policy.enter()
        return self

    @internals.never_compiled
    def stop(self) -> None:
        """Stop guarding new tensors. Those already saved stay guarded."""
        thread = threading.get_ident()
        blocks, top = self._blocks.get(thread), internals.top_hooks()
        if not blocks:
            raise RuntimeError(f"{self._name}: stop() needs a start() on the same thread")
        if top is None or top[1] is not blocks[-1][1]:
            raise RuntimeError(
                f"{self._name}: first stop the guard or saved-tensor hooks started inside it"
            )
        blocks.pop()
        if not blocks:
            del self._blocks[thread]
        self._policy.exit()
        _count_active(-1)
        internals.pop_hooks()

    def __enter__(self: GuardT) -> GuardT:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __call__(self, function: FunctionT) -> FunctionT:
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

        @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return guarded  # type: ignore[return-value]
