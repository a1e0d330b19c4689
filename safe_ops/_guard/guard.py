"""What the two guards have in common: the block, and how they work beside foreign hooks."""

import abc
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import records, stack, watcher
from .._saved.records import Record, Snapshot
from .._torch_internals import Hooks
from . import recomputation

GuardT = TypeVar("GuardT", bound="Guard")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Offer(NamedTuple):
    """What foreign hooks have unpacked."""

    tensor: Tensor
    is_recomputed: bool

    def is_own_copy(self, record: Record) -> bool:
        """Whether they have kept the values where no write to the record can reach."""
        return not self.is_recomputed and records.storage_of(self.tensor) != record.storage


class Policy(abc.ABC):
    """A guard's ``Keeper``: see _saved/stack.py."""

    is_careful = False
    watcher: Any = None
    ledger: Any = None

    def prepare(self) -> None:
        if self.ledger is None and (module := watcher.get()):
            self.watcher = module
            self.ledger = module.prepare(self.is_careful, recomputation.judge_function)

    def hold(self, tensor: Tensor, keeps: bool) -> Record:
        watched = self.watcher and self.watcher.watch(tensor, self.ledger, keeps)
        if watched:
            return watched
        if self.watcher:
            return Snapshot(tensor, self.watcher, self.ledger)
        recomputation.before_snapshot()
        snapshot = Snapshot(tensor, None, None, is_lazy=not self.is_careful)
        recomputation.note_snapshot(snapshot)
        return snapshot

    @abc.abstractmethod
    def pack(self, tensor: Tensor, keeps: bool = True) -> Any:
        """A record, or something that keeps one alive in the same way."""

    @abc.abstractmethod
    def unpack(self, packed: Any, offer: Offer | None = None) -> Tensor:
        """The tensor for backward, or an error."""

    def hooks(self) -> Hooks:
        return self.pack, self._unheard_unpack()

    def quickened(self, pack: Any, unpack: Any) -> Hooks:
        return pack, unpack

    def _unheard_unpack(self) -> Callable[..., Tensor]:
        """A new object each time, since a pair is known by its unpack."""
        module = watcher.loaded()  # It may be listening for the sake of another guard.
        return (
            functools.partial(module.unheard, self.unpack)
            if module
            else functools.partial(self.unpack)
        )

    def hooks_over(self, foreign: Hooks) -> tuple[Hooks, Callable[[], None]]:
        region, judge = recomputation.Region(self.watcher), self._unheard_unpack()

        def pack(tensor: Tensor) -> tuple[Any, Any, Tensor | None]:
            ours, references = self.pack(tensor, keeps=False), sys.getrefcount(tensor)
            theirs = foreign[0](tensor)
            if sys.getrefcount(tensor) == references:
                return ours, theirs, None
            # They keep the very object, which its owner can still reshape or rebind.
            ours.keep_alive()
            return ours, theirs, tensor

        def unpack(packed: tuple[Any, Any, Tensor | None]) -> Tensor:
            ours, theirs, kept = packed
            tensor, recomputes, stale = region.unpack(foreign[1], theirs)
            has_moved = kept is not None and _place(kept) != _place(ours.live())
            tensor = judge(ours, None if has_moved else Offer(tensor, region.has_recomputed))
            if recomputes:
                region.judge(stale)
            return tensor

        return (internals.never_compiled(pack), internals.never_compiled(unpack)), region.end

    def spare(self, packed: Any, has_foreign: bool) -> bool:
        # What is saved in a recomputation stands for a forward that may have had no guard.
        is_forward = internals.running_backward() < 0 or recomputation.is_unpacking_inputs()
        return is_forward or not has_foreign

    def enter(self) -> None:  # noqa: B027
        """Start whatever else must be active inside a block, on this thread."""

    def exit(self) -> None:  # noqa: B027
        """Undo the latest enter() of this thread."""


def _place(tensor: Tensor | None) -> tuple[Any, ...] | None:
    storage = records.storage_of(tensor)
    if tensor is None or not storage:
        return None
    return storage, tensor.shape, tensor.stride(), tensor.storage_offset()


class Guard:
    """A context manager and a decorator, which also has ``start()`` and ``stop()``."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name, self._policy = name, policy
        self._blocks: dict[int, list[stack.Block]] = {}

    @internals.never_compiled
    def start(self: GuardT) -> GuardT:
        """Guard all that this thread saves for backward, until :meth:`stop`."""
        if not self._blocks:
            self._policy.prepare()  # This can fail, so it comes before anything is changed.
        block = stack.start(self._policy)
        self._blocks.setdefault(threading.get_ident(), []).append(block)
        self._policy.enter()
        return self

    @internals.never_compiled
    def stop(self) -> None:
        """Stop guarding new tensors. Those already saved stay guarded."""
        thread = threading.get_ident()
        blocks = self._blocks.get(thread)
        if not blocks:
            raise RuntimeError(f"{self._name}: stop() needs a start() on the same thread")
        stack.stop(blocks.pop())
        if not blocks:
            del self._blocks[thread]
        self._policy.exit()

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
