"""What ``diagnose()`` keeps of a saved tensor, and its message once that is overwritten."""

import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from ... import _torch as internals
from ..._autograd import slots
from ..._autograd.graph import engine_call, nodes_of
from ..._autograd.tensors import storage_of
from ..._saved import callers, records, sites
from ..._saved.records import Culprit, Record
from .. import advice, errors, undeclared
from ..errors import InplaceError, quote
from . import calls, carried, history, node_lines, two_losses, writers
from .names import Callers

_ACTIVATIONS = ("Relu", "Relu6", "LeakyRelu", "Threshold", "Hardtanh")


class SavedTensor:
    """A record, and what a message about it will need."""

    def __init__(self, record: Record, tensor: Tensor) -> None:
        self.call = writers.running_name()
        self.record, self.storage = record, record.storage
        self.live, self.keep_alive = record.live, record.keep_alive
        self.saved_site, self.may_be_overwritten = sites.here(), False
        self.leaf = WeakIdRef(tensor) if internals.base_of(tensor).is_leaf else None
        self.callers = Callers()
        self.has_changed: Callable[[], bool] = bool  # By a write that the engine cannot hear.
        self.first_backward: int | None = None  # The first that has unpacked it.
        self.whole = None if record.storage else WeakIdRef(tensor)  # It is sparse, say.
        self.is_data = not record.requires_grad and (
            not (tensor.is_floating_point() or tensor.is_complex())
            or record.storage in self.callers.inputs
        )

    def culprit(self) -> Culprit:
        found = self.record.culprit()
        if found.site < 0 and self.whole and (tensor := self.whole()) is not None:
            site, tick, _ = calls.writes.get(tensor, calls.Event())
            return Culprit(site, tick, True) if tick > self.record.saved_at else found
        return found

    def was_rebound(self, copy: Tensor | None) -> bool:
        """Whether ``tensor.data = ...`` gave it other values, which stock would use."""
        tensor = self.leaf() if self.leaf else None
        if tensor is None or storage_of(tensor) == self.storage:
            return False
        saved = self.live() if copy is None else copy.expand(self.record.shape)
        return saved is None or not records.are_identical(saved, tensor)

    def saver(self) -> tuple[str, bool]:
        """The op that saved it, and whether as its own output."""
        if callers.is_in_foreign_unpack():
            return "checkpoint", False
        outer = internals.running_node()
        if outer is None:
            return "an op", False
        node = internals.inner_node(outer)
        is_output = self.record.producer == internals.sequence_number(outer)
        if node is None:  # An op saves its output just after it writes.
            name = re.sub(r"\..*|_", "", self.call.title())
            return name if is_output and name else "an in-place op", is_output
        if "result" in internals.slot_names(node.__class__):
            is_output = is_output or slots.of(node, "result")[0].data is self
        return re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2]), is_output

    def kind(self, saver: str, is_output: bool, written: int) -> str:
        if sites.site(written).is_in_backward and not self.record.is_parameter:
            return "backward_write"
        if self.record.is_parameter or sites.site(written).in_optimizer:
            return "parameter"
        if is_output:
            return "activation_output" if saver in _ACTIVATIONS else "producer_output"
        return "shared_input" if self.record.requires_grad or self.is_data else "buffer"

    def _of_a_weight(self, written: int) -> tuple[str, list[str], str]:
        """The kind, more facts and the cure, given the time of the write."""
        entries, earlier = node_lines.entries(), history.since(self.record.saved_at)
        boundary = node_lines.first_node_after(entries, written)
        node = carried.over_a_step(self.record.storage, boundary, entries)
        is_finished = self.first_backward not in (None, internals.running_backward())
        if node is not None and is_finished:
            is_retained = any(backward.retains_graph for backward in earlier)
            return "carried_graph", *carried.account(node, entries, is_retained)[1:]
        if node is None and earlier and earlier[0].tick < written:
            roots = nodes_of(internals.backward_roots(call)) if (call := engine_call()) else []
            cure = two_losses.cure(roots, earlier[0].tick) if roots else advice.TWO_LOSSES
            return "parameter", quote("Another loss had its backward at", earlier[0].site)[:1], cure
        return "parameter", [], advice.WRITTEN_TOO_SOON

    def _cure(self, kind: str, is_recomputed: bool) -> str:
        """protect() has no copy for a checkpoint to read, and none with a history."""
        can_protect = not is_recomputed and self.record.loss() is None
        live = self.live()
        if live is not None and (function := undeclared.writers.get(live)):
            return advice.UNDECLARED.format(function=function)
        if kind == "activation_output":
            return advice.ACTIVATION
        if kind == "backward_write":
            return advice.BACKWARD_WRITE
        if kind == "ctx_attribute":
            first, can_protect = advice.CTX_ATTRIBUTE, can_protect and not torch.is_grad_enabled()
        else:
            first = advice.CLONE_OUTPUT if kind == "producer_output" else advice.READ_CLONE
        is_partial = live is not None and calls.writes.get(live, calls.Event()).is_partial
        second = advice.IN_PIECES if is_partial else kind != "buffer" and advice.OUT_OF_PLACE
        return advice.joined(first, second, can_protect and advice.PROTECT)

    def error(self, attribute: str | None = None, is_recomputed: bool = False) -> InplaceError:
        """The tensor was saved by the running node, or kept under this name in its ctx."""
        record, culprit = self.record, self.culprit()
        names, is_unseen = self.callers.names(self.live()), not record.version_moved()
        saver, is_output = self.saver()
        kind = self.kind(saver, is_output, culprit.site)
        layer = f" in {names.layer}" * bool(names.layer)
        role = "output" if is_output else "weight" if kind == "parameter" else "input"
        saved = f"Saved by {saver}{layer}, as its {role}, at"
        if attribute:
            kind, saved = "ctx_attribute", f"Kept by {saver}{layer}, as ctx.{attribute}, at"
        # A write that neither a schema nor the version shows has bypassed torch.
        site = sites.site(culprit.site).frame
        written_at = site if culprit.is_declared or not is_unseen else None
        if written_at:
            facts = quote("Overwritten at", culprit.site)
            if by := writers.of(culprit):
                facts.append(f"  Written by {by}")
        elif site:
            facts = quote("Overwritten outside PyTorch, through memory handed out at", culprit.site)
        else:
            facts = ["  Overwritten outside PyTorch's ops, this thread or the diagnose() block"]
        call = engine_call()
        if kind == "parameter":
            kind, more, cure = self._of_a_weight(culprit.tick)
            facts = [*more, *facts]
        else:
            cure = self._cure(kind, is_recomputed)
        facts += quote(saved, self.saved_site)
        if call:
            facts += quote("Needed by the backward at", sites.here(call))[:1]
        facts.append(errors.describe(names.tensor, names.shape or record.shape))
        if is_unseen or attribute:
            facts.append(errors.MISSED)
        message = errors.compose(f"{errors.STOCKS_WORDS}.", facts, kind, cure)
        error = InplaceError(
            message,
            written_at,
            sites.site(self.saved_site).frame,
            kind,
            name=names.tensor,
            module=names.module,
            fault_line=errors.first_known(culprit.site, self.saved_site),
        )
        if not (is_unseen or attribute):  # Hooks switch stock's own check off.
            error.__cause__ = RuntimeError(errors.STOCKS_WORDS)
        return error
