"""What the guards ask of an engine.

The native engine hears of a write before it is made. It needs the extension and a recent torch.
The plain engine copies each tensor when it is saved, and needs neither.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._torch import Hooks
from .._torch.hooks import Hook
from .records import Record

ENGINE = "safe_ops_engine"  # On the ctx of a Function that ran under a guard: that guard's engine.
BEGAN = "safe_ops_began"  # And the tick at which it began.
DREW = "safe_ops_drew"  # This is set if its forward drew random numbers.


class Recomputation(NamedTuple):
    """A forward that a backward has run again."""

    tick: int  # When it first ran, by the engine's clock, or 0 if that is not known.
    next_node: int  # The sequence number of the first node that came after it.
    # Whether it may have read what an op has written since. If not, only a write that no schema
    # declared can have reached it.
    is_suspect: bool
    redrawn: int | None = None  # The site at which it drew other random numbers, if it did.


# Given a recomputation, the stale tensor that it was seen to read or None, and the number of its
# backward or None for the running one. It raises if that backward must not go on.
Judge = Callable[[Recomputation, Any, int | None], None]


class Engine(Protocol):
    run_node: Any  # Runs a tensor's node as autograd would, if a probe of this engine needs that.
    misses_extensions: bool  # Whether a C++ extension's write may go unheard, with no copy made.
    override_split: Any  # Puts a C++ kernel on a splitting op, or is None.

    def __hash__(self) -> int: ...

    def hooks_for_guards(self, judge: Judge) -> list[Hook]:
        """Install the hooks that the guards need of this engine, and list them."""

    def now(self) -> int:
        """A clock that orders saves and writes."""

    def new_copy_log(self, is_careful: bool) -> Any:
        """Counts one guard's copies. A careful guard also learns which writes changed nothing."""

    def record(self, tensor: Tensor, copies: Any, keeps: bool) -> Record:
        """Unless it keeps the tensor, the record lets its memory go when nothing else needs it."""

    def fast_hooks(self, copies: Any, pack: Any, unpack: Any) -> Hooks:
        """protect()'s pair of hooks, or built-in functions that call it only where they must."""

    def unobserved(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A new callable, whose reads of tensors do not count as those of a recomputation."""

    def date_writes(self) -> None:
        """Make sure that each write so far counts as earlier than the next tick."""

    def run_foreign_unpack(
        self, unpack: Callable[[], Tensor], since: int, first_node: int
    ) -> tuple[Tensor, bool, Any, int | None]:
        """Its tensor, whether it may have read a write from after that tick, and which if known.

        The last is as in ``Recomputation``.
        """

    def note_copy_used(self, record: Record, function: Any) -> None:
        """Backward is getting a record's copy. function is the Function that asked, if any."""

    def follow_first_write(self, tensor: Tensor, copies: Any) -> Callable[[], int | None]:
        """Later gives the sequence number of the first node after a write to it, if known."""

    def has_records(self) -> bool:
        """Whether any graph that a guard has covered may still be alive."""

    def count_draws(self) -> int:
        """A number that changes whenever an op on this thread draws random numbers."""

    def follow_recomputation(self, ctx: Any, copies: Any) -> object:
        """While the result lives, the backward of every Function is watched for a recomputation."""

    def count_overwrites(self) -> int | None:
        """How many writes have reached any record so far, if the engine can tell."""

    def attributing(self, inputs: list[Tensor]) -> AbstractContextManager[None]:
        """Stands around a call, so that a record which that call overwrites knows its line."""
