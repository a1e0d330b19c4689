"""``protect()``: backward sees every tensor as it was when it was saved."""

import functools
import warnings
from collections import Counter
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any, Literal, overload

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import exemptions, records, sites
from .._saved.records import Record, Snapshot
from .._torch_internals import Hooks
from . import errors, recomputation
from .errors import PARAMETER_CURE, InplaceError, StaleParameterWarning, place
from .guard import FunctionT, Guard, Offer, Policy

Parameters = Literal["warn", "allow", "raise"]
# Lets Python's default filter show a line's warning once, however many guards are made.
_shown: dict[Any, Any] = {}


@dataclass(frozen=True)
class Copies:
    """The copies that one line made necessary."""

    line: FrameSummary | None
    count: int
    bytes: int

    def __repr__(self) -> str:
        return f"<{place(self.line)}: {self.count} copies, {self.bytes:,} bytes>"


def _refusal(record: Record, is_parameter: bool) -> "functools.partial[InplaceError]":
    """Makes the error, given the problem. It does not keep the record's copy alive."""
    kind = "parameter" if is_parameter else "shared_input" if record.requires_grad else "buffer"
    frame = sites.site(record.culprit().site).frame
    return functools.partial(errors.refusal, frame, record.shape, kind)


def _loss(record: Record, loss: str) -> InplaceError:
    problem = f"No copy could be made: {errors.LOSSES[loss]}. Write to a clone() instead."
    return _refusal(record, record.is_parameter)(problem)


class _Protection(Policy):
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.totals: dict[int, tuple[int, int]] = {}  # Of snapshots: count and bytes by site.
        self.warned: set[int] = set()

    def quickened(self, pack: Any, unpack: Any) -> Hooks:
        return (
            self.watcher.quick_hooks(self.ledger, pack, unpack) if self.watcher else (pack, unpack)
        )

    @internals.never_compiled
    def pack(self, tensor: Tensor, keeps: bool = True) -> Record:
        record = self.hold(tensor, keeps)
        self._count(record)
        return record

    def _count(self, record: Record) -> None:
        if isinstance(record, Snapshot) and not record.is_counted and not record.is_shared():
            count, size = self.totals.get(record.saved_site, (0, 0))
            self.totals[record.saved_site] = count + 1, size + record.nbytes
            record.is_counted = True

    @internals.never_compiled
    def unpack(self, record: Any, offer: Offer | None = None) -> Tensor:
        if record.is_unread:
            return offer.tensor if offer else record.live()
        self._count(record)
        copy = record.copy()
        if loss := record.loss():
            if offer and offer.is_own_copy(record):
                return offer.tensor
            raise _loss(record, loss)
        if copy is None:
            return offer.tensor if offer else record.unmistakable()
        return self._cure(record, copy, offer)

    def _cure(self, record: Record, copy: Tensor, offer: Offer | None) -> Tensor:
        node = recomputation.running_function()
        recomputation.note_unpacked(record, node, bool(self.watcher))
        culprit, live = record.culprit(), record.live()
        is_parameter = record.is_parameter or sites.site(culprit.site).in_optimizer
        is_rebound = isinstance(record, Snapshot) and record.was_rebound()
        changed = record.version_moved() or (culprit.is_declared and not is_parameter)
        # On a GPU each comparison is a stall, so values are compared only where it decides.
        is_compared = not changed and (
            copy.is_cpu
            or (isinstance(record, Snapshot) and record.is_shared())
            or (node is not None and not internals.is_compiled_node(node))
            or (is_parameter and not sites.site(culprit.site).is_in_forward)
        )
        changed = changed or (is_compared and records.differs(record, copy, live))
        if isinstance(record, Snapshot) and (changed or not is_compared):
            is_exempt = exemptions.is_exempt(record, recomputation.may_look_at_node)
            if is_exempt is None and records.differs(record, copy, live):
                raise _loss(record, "hidden")
            if is_exempt:
                return offer.tensor if offer else live
        if changed and is_parameter:
            self._report_stale(record, culprit.site)
        if changed or is_rebound:
            problem = errors.recomputation_problem(is_parameter, is_certain=False)
            make_error = functools.partial(_refusal(record, is_parameter), problem)
            recomputation.note_cure(record, culprit, is_parameter, make_error)
        elif (
            is_compared
            and record.strides is not None
            and not culprit.is_declared
            and records.can_compare(live)
        ):
            return live  # Backward may write a result into it, for the caller to read.
        return records.restored(record, copy)

    def _report_stale(self, record: Record, written: int) -> None:
        if self.parameters == "raise":
            raise _refusal(record, True)(PARAMETER_CURE)
        number = written if written >= 0 else sites.here()
        if number < 0 and isinstance(record, Snapshot):  # As on the engine's own threads.
            number = record.saved_site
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
