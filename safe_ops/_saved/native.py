"""The native engine: csrc/saved/, which hears of a write before it is made."""

import bisect
import collections
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _build
from .. import _torch as internals
from .._torch import Hooks, hooks
from .._torch.names import is_older_than
from . import sites
from .cheap_ops import LIMITS, replay_of
from .engine import BEGAN, DREW, ENGINE, Judge, Recomputation
from .records import Record
from .snapshots import Snapshot

IS_SUPPORTED = not is_older_than("2.11")


class Recorder:
    """The ``Dropper`` of recompute(). From start() to stop() it records each result's recipe."""

    def __init__(self, extension: Any) -> None:
        self._extension = extension
        self.start, self.stop = extension.start_recording, extension.stop_recording
        self.hold, self.tally = extension.hold, extension.tally

    def hooks_over(self, inner: Hooks | None) -> Hooks:
        pack, unpack = self._extension.dropping_hooks(*(inner or (None, None)))
        return pack, functools.partial(unpack)  # The stack sets an attribute on the second.

    def owns(self, packed: Any) -> bool:
        return type(packed) in (self._extension.Checked, self._extension.Dropped)


class NativeEngine:
    misses_extensions = not hooks.HAS_STORAGE_CALLBACK

    def __init__(self, extension: Any) -> None:
        self._extension, self.recorder = extension, Recorder(extension)
        self.library = extension.__file__
        self.run_node, self.override_split = extension.run_node, extension.override_split
        self.has_records, self.count_draws = extension.has_records, extension.count_draws
        self.now, self.fast_hooks = extension.now, extension.fast_hooks
        self.new_copy_log = extension.new_copy_log
        self.count_overwrites = extension.count_overwrites
        # The tick of each recent write, and the sequence number that the next node was to get.
        self._ticks: collections.deque[int] = collections.deque(maxlen=1024)
        self._nodes: collections.deque[int] = collections.deque(maxlen=1024)
        extension.connect(self._locate_writer)
        os.register_at_fork(
            before=extension.before_fork,
            after_in_parent=extension.after_fork_in_parent,
            after_in_child=extension.after_fork_in_child,
        )
        _build.first_use.make_fork_wait()

    @internals.never_compiled
    def _locate_writer(self) -> sites.Writer:
        node = internals.next_sequence_number()
        if not self._nodes or self._nodes[-1] != node:
            self._ticks.append(self.now())
            self._nodes.append(node)
        return sites.locate_writer()

    def _install(self, *more: hooks.Hook) -> list[hooks.Hook]:
        own = hooks.WRITE_LISTENER, hooks.STORAGE_CALLBACK, hooks.POINTER_METHODS
        chosen = [hook for hook in (*own, hooks.STORAGE_ALLOCATOR, *more) if hook.applies]
        for hook in chosen:
            hook.install(self._extension)
        hooks.CUSTOM_OP_VERSIONS.install(self._extension.announce_and_bump)
        return [*chosen, hooks.CUSTOM_OP_VERSIONS]

    def hooks_for_guards(self, judge: Judge) -> list[hooks.Hook]:
        @internals.never_compiled
        def judge_function(
            ctx: Any, backward: int, tick: int, next_node: int, stale: Any, redrawn: int | None
        ) -> None:
            # The observer hears every Function in the process. One that ran under no guard is as
            # in stock, unless this backward also uses a cure. The plain engine follows its own.
            engine, tick = vars(ctx).get(ENGINE), tick or vars(ctx).get(BEGAN, 0)
            if engine is None or engine is self:
                if not vars(ctx).get(DREW):  # Any noise is then backward's own.
                    redrawn = None
                found = Recomputation(tick, next_node, stale is not None, redrawn)
                judge(found, engine and stale, backward)

        self._extension.set_judge(judge_function)
        return self._install(hooks.REBINDING, hooks.OP_OBSERVER, hooks.BACKWARD_OBSERVER)

    def hooks_for_recompute(self) -> list[hooks.Hook]:
        shared = self._install()
        replays = {name: replay_of(name) for name in self._extension.operator_names()}
        names = {name: replay.name() for name, replay in replays.items() if replay}
        hooks.CHEAP_OP_LISTENER.install(self._extension, names, LIMITS)
        hooks.SOFTMAX_OPS.install(self._extension)
        hooks.STORAGE_RESIZE.install(self._extension.before_resize)
        whole = torch.UntypedStorage(2, device="cpu")
        self._extension.learn_slices(whole, whole[:1])
        return [hooks.CHEAP_OP_LISTENER, hooks.STORAGE_RESIZE, *shared]

    def record(self, tensor: Tensor, copies: Any, keeps: bool) -> Record:
        watched = self._extension.watch(tensor, copies, keeps)
        return watched or Snapshot(tensor, self.now(), self._extension.track_writes(tensor, copies))

    def unobserved(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._extension.unobserved, function)

    def date_writes(self) -> None:
        """Every write is dated as it happens."""

    def run_foreign_unpack(
        self, unpack: Callable[[], Tensor], since: int, first_node: int
    ) -> tuple[Tensor, bool, Any, int | None]:
        try:
            self._extension.begin_unpacking(since, first_node)
            tensor = unpack()
        finally:
            stale, redrawn = self._extension.end_unpacking()
        return tensor, stale is not None, stale, redrawn

    def note_copy_used(self, record: Record, function: Any) -> None:
        """The observer of backward nodes follows Functions by itself."""

    def follow_first_write(self, tensor: Tensor, copies: Any) -> Callable[[], int | None]:
        record = self._extension.track_writes(tensor, copies)

        def first_node() -> int | None:
            place = bisect.bisect(self._ticks, record.culprit().tick)
            return self._nodes[place - 1] if place else None

        return first_node

    def follow_recomputation(self, ctx: Any, copies: Any) -> object:
        with internals.without_torch_function(), internals.outside_dispatch_modes():
            return self._extension.track_writes(torch.empty(1, device="cpu"), copies)

    def attributing(self, inputs: list[Tensor]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


_engine: NativeEngine | None = None


def loaded() -> NativeEngine | None:
    return _engine


def load() -> NativeEngine:
    """Build and load the extension if need be. This installs no hook."""
    global _engine
    with _build.first_use.lock:
        _engine = _engine or NativeEngine(_build.load_module(_build.saved_target()))
    return _engine
