"""``diagnose()``: names the line that overwrote a saved tensor, and the cure."""

import re
import textwrap
import threading
import weakref
from traceback import FrameSummary
from typing import Any, overload

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import exemptions, records, sites
from .._saved.records import Culprit, Record, Snapshot
from .._saved.writes import Link, WriteLog, WriteMode
from . import recomputation
from .errors import CURES, InplaceError, place
from .guard import FunctionT, Guard, Offer, Policy

_ACTIVATIONS = ("Relu", "LeakyRelu", "Threshold", "Hardtanh")


def _is_module_input(storage: int) -> bool:
    """Whether some running module was called with this storage as its first argument."""
    code = internals.module_call_code()
    calls = (frame.f_locals.get("args") for frame in sites.stack() if frame.f_code is code)
    return any(args and records.storage_of(args[0]) == storage for args in calls)


class _Trace:
    """A record, and what a message about it will need."""

    def __init__(self, record: Record, tensor: Tensor, writes: Link | None, last_op: str) -> None:
        self.last_op = last_op
        self.record, self.writes, self.storage = record, writes, record.storage
        self.live, self.keep_alive = record.live, record.keep_alive
        self.saved_site, self.is_spared = sites.here(), False
        self.leaf = weakref.ref(tensor) if internals.base_of(tensor).is_leaf else None
        self.is_data = not record.requires_grad and (
            not (tensor.is_floating_point() or tensor.is_complex())
            or _is_module_input(record.storage)
        )

    def culprit(self) -> Culprit:
        if self.writes and isinstance(self.record, Snapshot):
            with internals.outside_dispatch_modes(self.record.live()):
                return self.writes.culprit(self.record)
        return self.record.culprit()

    def was_rebound(self, copy: Tensor | None) -> bool:
        """Whether ``tensor.data = ...`` gave it other values, which stock would use."""
        tensor = self.leaf() if self.leaf else None
        if tensor is None or records.storage_of(tensor) == self.storage:
            return False
        saved = self.live() if copy is None else copy.expand(self.record.shape)
        return saved is None or not records.are_identical(saved, tensor)

    def saver(self) -> tuple[str, bool]:
        """The op that saved it, and whether as its own output."""
        if recomputation.is_unpacking_inputs():
            return "checkpoint", False
        outer = internals.running_node()
        if outer is None:
            return "an op", False
        node = internals.inner_node(outer)
        is_output = self.record.producer == internals.sequence_number(outer)
        if node is None:  # An op saves its output just after it writes.
            name = re.sub(r"^.*::|\..*|_", "", self.last_op.title())
            return name if is_output and name else "an in-place op", is_output
        if "result" in internals.slot_names(type(node)):
            is_output = is_output or internals.slots(node, "result")[0].data is self
        return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2]), is_output

    def kind(self, saver: str, is_output: bool, written: int) -> str:
        if self.record.is_parameter or sites.site(written).in_optimizer:
            return "parameter"
        if is_output:
            return "activation_output" if saver in _ACTIVATIONS else "producer_output"
        return "shared_input" if self.record.requires_grad or self.is_data else "buffer"


def _quote(label: str, frame: FrameSummary | None) -> list[str]:
    return [f"  {label} {place(frame)}", *([f"    {frame.line}"] if frame and frame.line else [])]


def _error(trace: _Trace) -> InplaceError:
    (saver, is_output), culprit = trace.saver(), trace.culprit()
    kind, saved_at = trace.kind(saver, is_output, culprit.site), sites.site(trace.saved_site).frame
    frame, unseen_by_stock = sites.site(culprit.site).frame, not trace.record.version_moved()
    # A write that neither a schema nor the version shows has bypassed torch.
    written_at = frame if culprit.is_declared or not unseen_by_stock else None
    if written_at:
        writer = _quote("Overwritten at", written_at)
    elif frame:
        writer = _quote("Overwritten outside PyTorch, through memory handed out at", frame)
    else:
        writer = ["  Overwritten outside PyTorch's ops, this thread or the diagnose() block"]
    lines = [
        "a tensor that backward needs has been modified by an inplace operation.",
        "",
        *writer,
        *_quote(f"Saved by {saver}, as its {'output' if is_output else 'input'}, at", saved_at),
        f"  Shape: {list(trace.record.shape)}",
        f"  Kind: {kind}",
        *(["  Stock PyTorch misses this write, and gives a wrong gradient."] * unseen_by_stock),
        "",
        textwrap.fill(f"Cure: {CURES[kind]}", 88, initial_indent="  ", subsequent_indent="  "),
    ]
    return InplaceError("\n".join(lines), written_at, saved_at, kind)


class _Diagnosis(Policy):
    is_careful = True

    def __init__(self) -> None:
        self.log = WriteLog()
        self.modes: dict[int, list[WriteMode]] = {}

    def enter(self) -> None:
        if not self.watcher:
            mode = WriteMode(self.log)
            self.modes.setdefault(threading.get_ident(), []).append(mode)
            mode.__enter__()

    def exit(self) -> None:
        if not self.watcher:
            internals.leave_dispatch_mode(self.modes[threading.get_ident()].pop())

    def spare(self, packed: Any, has_foreign: bool) -> bool:
        trace = packed[0] if has_foreign else packed
        if not trace.is_spared and self._is_at_fault(trace, trace.record.copy(), None):
            raise _error(trace)
        trace.is_spared = True
        return super().spare(packed, has_foreign)

    @internals.never_compiled
    def pack(self, tensor: Tensor, keeps: bool = True) -> _Trace:
        writes = None if self.watcher else self.log.since_now(tensor)
        last_op = self.watcher.last_op() if self.watcher else self.log.last_op
        return _Trace(self.hold(tensor, keeps), tensor, writes, last_op)

    def _is_at_fault(self, trace: _Trace, copy: Tensor | None, offer: Offer | None) -> bool:
        record = trace.record
        if trace.is_spared:
            return record.loss() is not None
        if offer and offer.is_own_copy(record):
            return False
        is_written = records.differs(record, copy, record.live()) or record.version_moved()
        if offer is None:
            return is_written or record.loss() is not None or trace.was_rebound(copy)
        # They may have kept or recomputed the right values.
        is_moved = is_written or (isinstance(record, Snapshot) and record.was_rebound())
        return record.loss() is not None or (
            is_moved and records.differs(record, copy, offer.tensor)
        )

    @internals.never_compiled
    def unpack(self, trace: _Trace, offer: Offer | None = None) -> Tensor:
        record = trace.record
        if not self.watcher:
            Snapshot.nodes_seen = 0
        copy = None if record.is_unread else record.copy()
        if not record.is_unread and self._is_at_fault(trace, copy, offer):
            if not (isinstance(record, Snapshot) and exemptions.is_exempt(record, lambda: True)):
                raise _error(trace)
        elif trace.is_spared and copy is not None:
            return records.restored(record, copy)
        return offer.tensor if offer else record.live()


@overload
def diagnose(function: FunctionT, /) -> FunctionT: ...
@overload
def diagnose() -> Guard: ...
def diagnose(function: Any = None, /) -> Any:
    """Make backward raise :class:`InplaceError` if a tensor that it needs was overwritten.

    The error gives the line that wrote, the line that saved, and the cure. Writes that
    stock misses are caught too. It is slow, so use it to debug. It is a context manager
    and a decorator, and has ``start()`` and ``stop()``.

    >>> import torch
    >>> try:
    ...     with diagnose():
    ...         y = torch.zeros(2, requires_grad=True).sigmoid()
    ...         y.add_(1).sum().backward()
    ... except InplaceError as error:
    ...     print(error.kind)
    producer_output
    """
    guard = Guard("diagnose", _Diagnosis())
    return guard if function is None else guard(function)
