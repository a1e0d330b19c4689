"""The plain engine's answers to the questions of _saved/engine.py."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.functions import is_ours
from ..._autograd.graph import OwnHook
from ..._autograd.tensors import storage_of
from ..._autograd.weak import SharedWeakSet, SharedWeakValues
from ..._torch import Hooks, hooks
from .. import callers, native, records, sites
from ..engine import BEGAN, DREW, Judge, Recomputation
from ..records import Culprit, Record
from ..snapshots import Snapshot


@dataclasses.dataclass(frozen=True)
class _CopyLog:
    """Every copy here is a snapshot, which the guard counts itself."""

    is_careful: bool

    def totals(self) -> dict[int, tuple[int, int]]:
        return {}


def _latest_backward() -> int:
    """Start a backward of nothing, to read its number."""
    numbers = []
    with internals.outside_dispatch_modes():
        leaf = torch.zeros((), requires_grad=True, device="cpu")
        leaf.register_hook(lambda _: numbers.append(internals.running_backward()))
        torch.autograd.grad(leaf, leaf, leaf.detach())
    return numbers[0]


def _random_state() -> int:
    """Of the default generators, which a recomputation that replays its noise puts back."""
    with internals.outside_dispatch_modes(), internals.without_torch_function():
        is_on_gpu = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        states = torch.get_rng_state(), *([torch.cuda.get_rng_state()] if is_on_gpu else [])
        return hash(tuple(ctypes.string_at(state.data_ptr(), state.nbytes) for state in states))


def _is_intact(record: Record) -> bool:
    return not (record.version_moved() or records.differs(record, record.copy(), record.live()))


class PlainEngine:
    run_node = override_split = None
    misses_extensions = False

    def __init__(self) -> None:
        self.now: Callable[[], int] = itertools.count(1).__next__
        self.new_copy_log, self.count_draws = _CopyLog, _random_state
        self._alive = weakref.WeakSet[Snapshot]()
        self._by_storage = SharedWeakValues[SharedWeakSet[Snapshot]]()
        self._judge: Judge
        self._recent: collections.deque[weakref.ref[Snapshot]] = collections.deque(maxlen=256)

    def hooks_for_guards(self, judge: Judge) -> list[hooks.Hook]:
        self._judge = judge
        return []

    def record(self, tensor: Tensor, copies: _CopyLog, keeps: bool) -> Record:
        # A write that is not dated counts as the latest, so dating only spares refusals.
        self._date_writes(None if internals.may_start_recomputation(sites.hook_caller()) else 2)
        snapshot = Snapshot(tensor, self.now())
        self._recent.append(weakref.ref(snapshot))
        self._alive.add(snapshot)
        snapshot.fellows = self._by_storage.setdefault(snapshot.storage, SharedWeakSet())
        snapshot.fellows.add(snapshot)
        if internals.running_backward() >= 0 and (function := callers.running_function()):
            self._follow(function, vars(function).get(BEGAN, 0), -1)
        return snapshot

    def _date_writes(self, most: int | None = None) -> None:
        """Give a tick to each recent snapshot whose tensor has been overwritten, latest first."""
        # An iterator would raise if another thread added one, and the deque never shrinks.
        for back in range(len(self._recent))[:most]:
            if snapshot := self._recent[-1 - back]():
                snapshot.date(self.now)

    def _follow(self, function: Any, tick: int, first_node: int) -> None:
        """Report this Function's backward if it builds a graph and runs a backward on that."""
        backward, next_node = internals.running_backward(), internals.sequence_number(function)
        if is_ours(function) or function.metadata.get(__name__) == backward:
            return
        function.metadata[__name__], before = backward, _latest_backward()
        state = (vars(function).get(DREW) or [None])[-1]

        def after(*_: Any) -> None:
            handle.remove()
            has_built = internals.next_sequence_number() > first_node
            is_same = internals.running_backward() == backward
            if is_same and has_built and _latest_backward() > before + 1:
                redrawn = None if state in (None, _random_state()) else -1
                self._judge(Recomputation(tick, next_node, True, redrawn), None, None)

        handle = function.register_hook(OwnHook(after))

    def fast_hooks(self, copies: _CopyLog, pack: Any, unpack: Any) -> Hooks:
        return pack, unpack

    def unobserved(self, function: Callable[..., Any]) -> Callable[..., Any]:
        other = native.loaded()  # Its observers may be on for the sake of another guard.
        return other.unobserved(function) if other else functools.partial(function)

    def date_writes(self) -> None:
        self._date_writes()

    def run_foreign_unpack(
        self, unpack: Callable[[], Tensor], since: int, first_node: int
    ) -> tuple[Tensor, bool, Any, int | None]:
        state = _random_state()
        return unpack(), True, None, None if state == _random_state() else -1

    def note_copy_used(self, record: Record, function: Any) -> None:
        if function is not None:
            self._follow(function, record.saved_at, internals.next_sequence_number())

    def follow_first_write(self, tensor: Tensor, copies: _CopyLog) -> Callable[[], int | None]:
        return lambda: None

    def has_records(self) -> bool:
        return bool(self._alive)

    def follow_recomputation(self, ctx: Any, copies: _CopyLog) -> object:
        states: list[int] = []  # At the start of each of its backwards.
        ctx.register_prehook(OwnHook(lambda _: states.append(_random_state())))
        return states

    def count_overwrites(self) -> None:
        """No write is heard."""

    @contextlib.contextmanager
    def attributing(self, inputs: list[Tensor]) -> Iterator[None]:
        with internals.without_torch_function():
            near = (s for t in inputs for s in self._by_storage.get(storage_of(t) or -1) or ())
            intact = [s for s in set(near) if s.heard.site < 0 and _is_intact(s)]
        try:
            yield
        finally:
            with internals.without_torch_function():
                for snapshot in itertools.filterfalse(_is_intact, intact):
                    snapshot.heard = Culprit(sites.of_write(), self.now(), True)


PLAIN = PlainEngine()
