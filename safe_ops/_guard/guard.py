"""What the two guards have in common: the block, and how they work beside foreign hooks."""

import abc
import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import graph
from .._autograd.readers import Overwrite
from .._autograd.tensors import storage_of
from .._saved import callers, records, sites, stack
from .._saved.blocks import Scope
from .._saved.engine import Engine
from .._saved.records import Record
from .._torch import Hooks
from . import active, errors, observation, recomputation
from .cured import Cure, history_of

_NOTHING = contextlib.nullcontext()


class Unpacked(NamedTuple):
    """What foreign hooks have unpacked."""

    tensor: Tensor
    is_recomputed: bool

    def is_own_copy(self, record: Record) -> bool:
        """Whether they have kept the values where no write to the record can reach."""
        return not self.is_recomputed and storage_of(self.tensor) != record.storage


class Policy(abc.ABC):
    """A guard's ``Keeper``: see _saved/stack.py."""

    is_careful = False
    cures = False  # Whether views that stock bans from being written may be.
    engine: Engine
    copies: Any = None  # The engine's count of them. It is None until the first start.

    def use(self, engine: Engine) -> None:
        self.engine, self.copies = engine, engine.new_copy_log(self.is_careful)
        self._began = engine.now()

    @abc.abstractmethod
    def choose_engine(self) -> Engine: ...

    def hold(self, tensor: Tensor, keeps: bool) -> Record:
        return self.engine.record(tensor, self.copies, keeps)

    @abc.abstractmethod
    def pack(self, tensor: Tensor, keeps: bool = True) -> Any:
        """A record, or something that keeps one alive in the same way."""

    @abc.abstractmethod
    def unpack(self, packed: Any, unpacked: Unpacked | None = None) -> Tensor:
        """The tensor for backward, or an error."""

    def hooks(self) -> Hooks:
        return self.pack, self.engine.unobserved(self.unpack)

    def with_fast_path(self, pack: Any, unpack: Any) -> Hooks:
        return pack, unpack

    def hooks_over(self, foreign: Hooks) -> tuple[Hooks, Callable[[], None]]:
        block, check = recomputation.ForeignBlock(self.engine), self.engine.unobserved(self.unpack)
        rerun, end_first_run = self.in_checkpoint()

        def end() -> None:
            block.end()
            end_first_run()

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
            with active.recomputing(self), rerun():
                tensor, judge_recomputation = block.unpack(foreign[1], theirs)
            has_moved = kept is not None and _place(kept) != _place(ours.live())
            tensor = check(ours, None if has_moved else Unpacked(tensor, block.has_recomputed))
            judge_recomputation()
            return tensor

        return (internals.never_compiled(pack), internals.never_compiled(unpack)), end

    def allow_overwrite(self, packed: Any, has_foreign: bool) -> bool:
        # What is saved in a recomputation stands for a forward that may have had no guard.
        is_forward = internals.running_backward() < 0 or callers.is_in_foreign_unpack()
        return is_forward or not has_foreign

    def check_readers(self, cure: Cure, memory: torch.UntypedStorage | None) -> None:
        """Stock would stop here. Raise if anything has read the new values, or does so later."""
        observation.check(self.engine, cure, memory)
        recomputation.check_earlier_backwards(self.engine, cure)
        if memory is not None:
            history_of(self.engine).cures.add(cure, memory)

    def on_overwrite(self, overwrite: Overwrite) -> None:
        # Nothing has saved the tensor, so the engine knows no more of the write than its op does.
        refusal = functools.partial(errors.refusal, sites.site(-1), None, "activation_output")
        made = overwrite.made if overwrite.made >= 0 else graph.oldest_node()
        times = 0, self._began, self.engine.now()
        cure = Cure(overwrite.storage, made, math.inf, *times, True, False, refusal)
        recomputation.note_cure(self.engine, cure)
        self.check_readers(cure, overwrite.memory)

    def enter(self) -> Any:  # noqa: B027
        """Start whatever else must be active inside a block, on this thread."""

    def exit(self, token: Any) -> None:  # noqa: B027
        """Undo the enter() that returned this."""

    def in_checkpoint(
        self,
    ) -> tuple[Callable[[], contextlib.AbstractContextManager[Any]], Callable[[], None]]:
        """A checkpoint may be starting. Return a context for its reruns, and a call for its end."""
        return contextlib.nullcontext, lambda: None

    def in_forward(self, ctx: Any) -> contextlib.AbstractContextManager[Any]:
        """The context of a custom Function's forward."""
        return _NOTHING

    @abc.abstractmethod
    def after_forward(self, ctx: Any) -> None:
        """A custom Function has put all that it keeps into its ctx."""

    def note_cured(self, tensor: Tensor, kind: str) -> Tensor:
        """This stands where stock has a view that may not be written."""
        return tensor

    def note_forbidden(self, tensor: Tensor, kind: str) -> Tensor:
        """Stock is about to hand on such a view of this."""
        return tensor

    def watch_unheard(self, tensor: Tensor) -> Callable[[], bool]:
        """A test of whether a write that the engine could not hear has changed the tensor."""
        return bool

    def old_values(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A function that copies the tensor as it is now, whatever is written meanwhile."""
        record = self.hold(tensor, keeps=True)
        return lambda: records.restored(
            record, record.live() if (copy := record.copy()) is None else copy
        )


def _place(tensor: Tensor | None) -> tuple[Any, ...] | None:
    storage = storage_of(tensor)
    if tensor is None or not storage:
        return None
    return storage, tensor.shape, tensor.stride(), tensor.storage_offset()


class Guard(Scope):
    def __init__(self, name: str, policy: Policy) -> None:
        super().__init__(name)
        self._policy = policy

    def _begin(self) -> tuple[stack.Block, Any]:
        if self._policy.copies is None:  # This can fail, so it comes before anything is changed.
            self._policy.use(self._policy.choose_engine())
        return stack.start(stack.Block(self._policy)), self._policy.enter()

    def _end(self, token: tuple[stack.Block, Any]) -> None:
        stack.stop(token[0])
        self._policy.exit(token[1])

    @internals.never_compiled
    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        errors.add_hint(exception[1] if exception else None, self._name)
