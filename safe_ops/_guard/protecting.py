"""``protect()``: backward sees every tensor as it was when it was saved."""

import functools
import math
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any, Literal, overload

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import records, sites
from .._saved.hooks import FunctionT, Guard, Policy
from .._saved.records import Record, Snapshot, State
from .._torch_internals import Hooks
from . import recomputation
from .errors import PARAMETER_CURE, InplaceError, StaleParameterWarning, place
from .recomputation import Cure, Moment

Parameters = Literal["warn", "allow", "raise"]
# Lets Python's default filter show a line's warning once, however many guards are made.
_shown: dict[Any, Any] = {}
_snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()


@dataclass(frozen=True)
class Copies:
    """The copies that one line made necessary."""

    line: FrameSummary | None
    count: int
    bytes: int

    def __repr__(self) -> str:
        return f"<{place(self.line)}: {self.count} copies, {self.bytes:,} bytes>"


def _refusal(record: Record, is_parameter: bool, problem: str) -> InplaceError:
    frame, facts = sites.site(record.held.site).frame, record.facts
    kind = "parameter" if is_parameter else "shared_input" if facts.requires_grad else "buffer"
    return InplaceError(
        f"protect(): a {'parameter' if is_parameter else 'tensor'} of shape "
        f"{list(facts.shape)} that backward needs has been modified by an inplace operation "
        + (f"at {place(frame)}. " if frame else "(diagnose() finds the line). ")
        + problem,
        frame,
        kind=kind,
    )


class _Protection(Policy):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.parameters = parameters
        self.totals: dict[int, tuple[int, int]] = {}  # Of snapshots: count and bytes by site.
        self.warned: set[int] = set()

    def hooks(self) -> Hooks:
        unpack = functools.partial(self.unpack)  # A pair is known by its own unpack object.
        if barrier := records.barrier():
            return barrier.with_shortcut(self.ledger, self.pack, unpack), unpack
        return self.pack, unpack

    def hooks_over(self, foreign: Hooks) -> Hooks:
        code = getattr(foreign[0], "__code__", None)
        recomputes = code is not None and code.co_filename == sites.CHECKPOINT
        region = self._enter_region() if recomputes else None

        def pack(tensor: Tensor) -> tuple[Any, Any]:
            return self.pack(tensor, keep_alive=False), foreign[0](tensor)

        def unpack(packed: tuple[Any, Any]) -> Tensor:
            record, theirs = Record(packed[0]), foreign[1](packed[1])
            if region:
                recomputation.note_region(region)
            self._note_if_checkpoint_input(record)
            if record.state is not State.COPIED or record.is_filled_by_its_op():
                return theirs
            return self._use_copy(record)

        return internals.never_compiled(pack), internals.never_compiled(unpack)

    def _enter_region(self) -> Moment:
        # Nothing else tells when these were overwritten.
        for snapshot in list(_snapshots):
            if snapshot.copied_at == math.inf and snapshot.version_moved():
                snapshot.copied_at = records.now()
        return Moment(records.now(), internals.next_sequence_number())

    @internals.never_compiled
    def pack(self, tensor: Tensor, keep_alive: bool = True) -> Any:
        if _snapshots and sites.called_by_checkpoint():
            self._enter_region()
        held = records.hold(tensor, self.ledger, keep_alive)
        if isinstance(held, Snapshot):
            count, size = self.totals.get(held.saved_site, (0, 0))
            self.totals[held.saved_site] = count + 1, size + held.nbytes
            _snapshots.add(held)
            if self.ledger and held.facts().is_parameter:
                self.ledger.note_blind_spot()
        return held

    @internals.never_compiled
    def unpack(self, held: Any) -> Tensor:
        record = Record(held)
        self._note_if_checkpoint_input(record)
        if record.is_filled_by_its_op():
            return held.live()
        if record.is_lost():
            raise _refusal(
                record,
                record.facts.is_parameter,
                "No copy could be made: the write used a pointer taken before the tensor was "
                "saved, or was captured into a CUDA graph. Write to a clone() instead.",
            )
        return self._use_copy(record) if record.state is State.COPIED else record.original()

    def _note_if_checkpoint_input(self, record: Record) -> None:
        node = internals.running_node()
        if sites.called_by_checkpoint() or (node and "Checkpoint" in node.name()):
            moment = Moment(record.held.saved_at, record.facts.next_node)
            recomputation.note_region(moment, record.facts.storage)

    def _use_copy(self, record: Record) -> Tensor:
        held, facts = record.held, record.facts
        is_parameter = facts.is_parameter or sites.site(held.site).in_optimizer
        # Values are compared only for parameters: on a GPU each comparison is a stall.
        changed = record.is_overwritten() if is_parameter else held.version_moved()
        if changed and not record.is_running_statistic():
            if is_parameter:
                self._report_stale(record)
            error = _refusal(
                record,
                is_parameter,
                "This backward also recomputes a checkpoint that ran before that write, and "
                "could read the new values. "
                + (PARAMETER_CURE if is_parameter else "Write out of place, or to a clone()."),
            )
            recomputation.note_cure(
                Cure(facts.producer, held.copied_at, facts.storage, is_parameter, error)
            )
        return record.original()

    def _report_stale(self, record: Record) -> None:
        if self.parameters == "raise":
            raise _refusal(record, True, PARAMETER_CURE)
        written = record.held.site
        number = written if written >= 0 else sites.here()
        if self.parameters == "allow" or number in self.warned:
            return
        frame = sites.site(number).frame
        when = f"at or after {place(frame)}" if written >= 0 else "after the forward"
        warnings.warn_explicit(
            f"A parameter changed {when}, and backward is using its old value. That "
            "gradient is right for the forward that ran, but may not be the one you mean. "
            f"{PARAMETER_CURE} To keep it as it is, use protect(parameters='allow').",
            StaleParameterWarning,
            frame.filename if frame else "<unknown>",
            frame.lineno or 0 if frame else 0,
            registry=_shown,
        )
        self.warned.add(number)


class Protector(Guard):
    _policy: _Protection

    @property
    def copies(self) -> list[Copies]:
        """What has been copied so far, by line, with the most bytes first."""
        counts: Counter[int] = Counter()
        sizes: Counter[int] = Counter()
        ledger = self._policy.ledger
        watched = ledger.totals() if ledger else {}
        for site, (count, size) in (*self._policy.totals.items(), *watched.items()):
            counts[site] += count
            sizes[site] += size
        return [Copies(sites.site(s).frame, counts[s], size) for s, size in sizes.most_common()]


@overload
def protect(function: FunctionT, /) -> FunctionT: ...
@overload
def protect(*, parameters: Parameters = "warn") -> Protector: ...
def protect(function: Any = None, /, *, parameters: Parameters = "warn") -> Any:
    """Make backward see every tensor as it was when it was saved.

    Args:
        parameters: what to do when backward needs a parameter that has since changed:
            ``"warn"`` once per line, ``"allow"`` or ``"raise"``.

    A saved tensor is copied just before it is first overwritten. The write and the
    backward may come after the block. Use this as a context manager, as a decorator, or
    through ``start()`` and ``stop()``. Its ``copies`` lists what was copied, by line.

    >>> import torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> with protect():
    ...     y = x.sigmoid()
    >>> y.add_(1).sum().backward()
    >>> x.grad
    tensor([0.2500, 0.2500])
    """
    if parameters not in ("warn", "allow", "raise"):
        raise ValueError(
            f'protect: parameters must be "warn", "allow" or "raise", not {parameters!r}'
        )
    guard = Protector("protect", _Protection(parameters))
    return guard if function is None else guard(function)
