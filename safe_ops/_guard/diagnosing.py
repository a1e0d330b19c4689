"""``diagnose()``: names the line that overwrote a saved tensor, and the cure."""

import math
import re
import textwrap
import threading
import weakref
from traceback import FrameSummary
from typing import Any, overload

from torch import Tensor

from .. import _torch_internals as internals
from .._saved import records, sites
from .._saved.hooks import FunctionT, Guard, Policy
from .._saved.records import Record, State
from .._saved.writes import WriteMode
from .._torch_internals import Hooks
from .errors import CURES, InplaceError, place

_ACTIVATIONS = ("Relu", "LeakyRelu", "Threshold", "Hardtanh")


def _is_module_input(storage: int) -> bool:
    """Whether some running module was called with this storage as its first argument."""
    code = internals.module_call_code()
    calls = (frame.f_locals.get("args") for frame in sites.stack() if frame.f_code is code)
    return any(args and records.storage_of(args[0]) == storage for args in calls)


class _Trace(Record):
    """A record that also knows where it was saved and, later, where it was written."""

    def __init__(
        self, held: Any, tensor: Tensor, siblings: "weakref.WeakSet[_Trace]", last_write: str
    ) -> None:
        super().__init__(held)
        self.siblings = siblings  # Of the same storage. The set lives as long as they do.
        siblings.add(self)
        self.saved_site, self.written_site = sites.here(), -1
        self.is_settled = self.is_spared = False
        self.last_write = last_write
        self.original_tensor = weakref.ref(tensor) if self.facts.producer < 0 else None
        self.is_data = not self.facts.requires_grad and (
            not (tensor.is_floating_point() or tensor.is_complex())
            or _is_module_input(self.facts.storage)
        )

    def before_write(self) -> None:
        """Suspect this line, unless an earlier one has already done the damage."""
        # Some ops move the version before they write, so that alone clears no first suspect.
        self.is_settled = (
            self.is_settled
            or (self.written_site >= 0 and self.held.version_moved())
            or self.differs_from(self.held.live())
        )
        if not self.is_settled:
            self.written_site = sites.here()

    def was_rebound(self) -> bool:
        """Whether ``tensor.data = ...`` gave it other values, which stock would use."""
        tensor = self.original_tensor() if self.original_tensor else None
        if tensor is None or records.storage_of(tensor) == self.facts.storage:
            return False
        return not records.are_identical(self.original(), tensor)

    def saver(self) -> tuple[str, bool]:
        """The op that saved it, and whether as its own output."""
        if sites.called_by_checkpoint():
            return "checkpoint", False
        node = internals.running_node()
        if node is None:
            return "an op", False
        name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
        is_output = self.facts.producer == internals.sequence_number(node)
        if name == records.VIEW_ADAPTER:  # An op saves its output just after it writes.
            name = self.last_write if is_output else "an in-place op"
        return name, is_output

    def kind(self, saver: str, is_output: bool) -> str:
        if self.facts.is_parameter or sites.site(self.written_site).in_optimizer:
            return "parameter"
        if is_output:
            is_activation = saver in _ACTIVATIONS
            return "activation_output" if is_activation else "producer_output"
        return "shared_input" if self.facts.requires_grad or self.is_data else "buffer"


def _quote(label: str, frame: FrameSummary | None) -> list[str]:
    return [f"  {label} {place(frame)}", *([f"    {frame.line}"] if frame and frame.line else [])]


class _Diagnosis(Policy):
    def __init__(self) -> None:
        super().__init__()
        self.modes: dict[int, list[WriteMode]] = {}
        self.by_storage: weakref.WeakValueDictionary[int, weakref.WeakSet[_Trace]] = (
            weakref.WeakValueDictionary()
        )
        self.stopped_at = math.inf
        self.last_write = ""

    def hooks(self) -> Hooks:
        def unpack(trace: _Trace) -> Tensor:
            return self.judge(trace, None)

        return self.pack, internals.never_compiled(unpack)

    def hooks_over(self, foreign: Hooks) -> Hooks:
        def pack(tensor: Tensor) -> tuple[_Trace, Any]:
            return self.pack(tensor, keep_alive=False), foreign[0](tensor)

        def unpack(packed: tuple[_Trace, Any]) -> Tensor:
            return self.judge(packed[0], foreign[1](packed[1]))

        return internals.never_compiled(pack), internals.never_compiled(unpack)

    def enter(self) -> None:
        self.stopped_at = math.inf
        mode = WriteMode(self.before_write)
        self.modes.setdefault(threading.get_ident(), []).append(mode)
        mode.__enter__()

    def exit(self) -> None:
        self.modes[threading.get_ident()].pop().__exit__(None, None, None)
        self.stopped_at = records.now()

    def spare(self, packed: _Trace) -> None:
        self.judge(packed, None)
        packed.is_spared = True

    @internals.never_compiled
    def pack(self, tensor: Tensor, keep_alive: bool = True) -> _Trace:
        with internals.outside_dispatch_modes():
            held = records.hold(tensor, self.ledger, keep_alive)
            siblings = self.by_storage.setdefault(records.storage_of(tensor), weakref.WeakSet())
            return _Trace(held, tensor, siblings, self.last_write)

    def before_write(self, op: str, written: list[Tensor]) -> None:
        self.last_write = op.title().replace("_", "")  # As its node would be named.
        for storage in filter(None, map(records.storage_of, written)):
            for trace in list(self.by_storage.get(storage, ())):
                trace.before_write()

    def judge(self, trace: _Trace, theirs: Tensor | None) -> Tensor:
        """The tensor for backward, unless it was overwritten. Foreign hooks offer theirs."""
        if trace.is_filled_by_its_op():
            return trace.held.live() if theirs is None else theirs
        with internals.outside_dispatch_modes():
            if theirs is not None:  # They may have kept or recomputed the right values.
                at_fault = trace.is_overwritten() and trace.differs_from(theirs)
                at_fault = at_fault and not trace.is_running_statistic()
            elif trace.is_spared:
                at_fault = trace.is_lost()
            else:
                silent = trace.differs_from(trace.held.live()) or trace.was_rebound()
                at_fault = trace.held.version_moved() or (
                    silent and not trace.is_running_statistic()
                )
            if at_fault:
                raise self.error(trace)
            return trace.original() if theirs is None else theirs

    def error(self, trace: _Trace) -> InplaceError:
        saver, is_output = trace.saver()
        kind, saved_at = (trace.kind(saver, is_output), sites.site(trace.saved_site).frame)
        written_at, tripped_at = (
            sites.site(s).frame for s in (trace.written_site, trace.held.site)
        )
        unseen_by_stock = not trace.held.version_moved()
        # Inside the block, a write that neither the mode nor the version saw bypassed torch.
        if not written_at and (not unseen_by_stock or trace.held.copied_at > self.stopped_at):
            written_at = tripped_at
        if written_at:
            writer = _quote("Overwritten at", written_at)
        elif tripped_at and trace.state is State.COPIED:
            writer = _quote("Overwritten outside PyTorch, through memory handed out at", tripped_at)
        else:
            writer = ["  Overwritten outside PyTorch's ops, this thread or the diagnose() block"]
        lines = [
            "a tensor that backward needs has been modified by an inplace operation.",
            "",
            *writer,
            *_quote(f"Saved by {saver}, as its {'output' if is_output else 'input'}, at", saved_at),
            f"  Shape: {list(trace.facts.shape)}",
            f"  Kind: {kind}",
            *(["  Stock PyTorch misses this write, and gives a wrong gradient."] * unseen_by_stock),
            "",
            textwrap.fill(f"Cure: {CURES[kind]}", 88, initial_indent="  ", subsequent_indent="  "),
        ]
        return InplaceError("\n".join(lines), written_at, saved_at, kind)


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
