"""Compares a checkpoint's second run with its first, call by call, for ``diagnose()``."""

import dataclasses
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _torch as internals
from ..._autograd.graph import engine_call
from ..._autograd.tensors import storage_of, tensors_in
from ..._saved import sites
from ..._saved.records import can_compare
from .. import advice
from ..errors import MISSED, OTHER_NOISE, InplaceError, quote
from . import calls, leaks, stock_errors
from .names import Callers

_MOST_STEPS = 20_000
_MOST_ROUNDING = 3e-2
_SILENT = (
    "state has been rebound, or modified by an inplace operation. Backward recomputes a "
    "checkpoint, and it has read the new values."
)
_UNFILLED = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    Tensor.new_empty,
    Tensor.new_empty_strided,
)
# These update their running statistics in each run, and do not read them back.
_NORMS = F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm
_RRELUS = F.rrelu, torch.rrelu  # In place it saves its result, and so is stopped only after.
# These hand a tensor's values to Python, where we cannot follow them.
_READS = frozenset(
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__index__", "__int__")
)
_unfilled = calls.Notes()


class Write(NamedTuple):
    site: int = -1
    is_own: bool = False  # Whether the checkpointed function made it, in its first run.

    def account(self) -> tuple[list[str], str, int]:
        """The facts, the cure and the site at fault, if a second run has read what it wrote."""
        cure = advice.OWN_STATE if self.is_own else advice.WRITTEN_STATE
        return quote("What it reads was overwritten at", self.site), cure, self.site


@dataclasses.dataclass(frozen=True)
class Step:
    key: Any  # The function, and the instruction that called it.
    site: int
    shape: torch.Size
    digest: Tensor
    tolerance: float
    written: Write  # To state that it comes from.
    inputs: Tensor  # Their digests, where the two runs may round differently.
    constants: list[Any]
    has_drawn: bool
    callers: Callers | None  # In a second run.


def _digest(tensor: Tensor) -> Tensor:
    """Its norm, and its product with a fixed direction. They stay on its device."""
    wide = torch.float64 if tensor.is_cpu else torch.float32
    flat = tensor.detach().reshape(-1).to(wide).nan_to_num(0, 0, 0)
    direction = torch.arange(len(flat), dtype=wide, device=flat.device).cos_()
    return torch.stack([flat.norm(), (flat * direction).sum()])


def _caller() -> tuple[Any, int]:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def _bounds(call: calls.Call) -> list[Tensor]:
    """The tensors in a call's slices, as in ``x[:end]``."""
    indices = [i for a in call.arguments for i in (a if type(a) is tuple else (a,))]
    return list(tensors_in([(i.start, i.stop, i.step) for i in indices if type(i) is slice]))


def _is_comparable(tensor: Tensor) -> bool:
    return bool(storage_of(tensor)) and not tensor.is_complex() and can_compare(tensor)


def _are_close(digests: Tensor, digest: Tensor, tolerance: float) -> Tensor:
    """Of each row of digests."""
    return (digests - digest).abs().amax(-1) <= tolerance * digest[..., 0]


def _is_rounding(step: Step, firsts: list[Step]) -> bool:
    """Whether a call of the first run had these inputs, and so differs by rounding alone.

    An op can magnify the rounding of an earlier one to any size. But with the very same inputs a
    large difference has another cause, such as a random number.
    """
    for first in firsts:
        if first.constants != step.constants or first.inputs.shape != step.inputs.shape:
            continue
        theirs, ours = first.inputs.cpu(), step.inputs.cpu()
        is_small = _are_close(first.digest.cpu(), step.digest.cpu(), _MOST_ROUNDING)
        if _are_close(theirs, ours, step.tolerance).all() and (
            is_small or not torch.equal(theirs, ours)
        ):
            return True
    return False


class CheckpointRun:
    """A digest of each result in one run of a checkpointed function."""

    def __init__(self, first: "CheckpointRun | None" = None) -> None:
        """A second run is given the first."""
        self.steps: list[Step] = []
        self.first, self.ended, self.site = first, 0, sites.here()
        # A reentrant checkpoint first runs with gradients off, and some ops then round otherwise.
        self.changes_kernels: bool = first.changes_kernels if first else not torch.is_grad_enabled()
        self.caches_casts = torch.is_autocast_cache_enabled() and any(
            map(torch.is_autocast_enabled, ("cpu", "cuda"))
        )
        self.outputs = leaks.Outputs()
        self.rebound = -1  # The site of its last assignment to a tensor's .data.
        self.undrawn = -1  # The site of an RReLU that was stopped before it drew its noise.
        # A first run's own. For a second, those that a result comes from.
        self.writes = calls.Notes()
        self.read = Write()  # The first to a tensor whose values Python has then had.

    def _written(self, inputs: list[Tensor]) -> Write:
        for tensor in inputs if self.first else ():
            event, first = calls.writes.get(tensor, calls.Event()), self.first or self
            if first.ended < event.tick and not sites.site(event.site).is_in_backward:
                return Write(event.site)
            if found := first.writes.get(tensor) or self.writes.get(tensor):
                return found
        return Write()

    def _add_step(self, call: calls.Call, place: int, tensor: Tensor, written: Write) -> None:
        if len(self.steps) >= _MOST_STEPS or not _is_comparable(tensor):
            return
        # A GPU's kernels may add in another order each time.
        tolerance = 1e-6 if tensor.is_cpu else 3e-2 if tensor.itemsize < 4 else 1e-3
        read = filter(_is_comparable, call.inputs if self.changes_kernels else ())
        with (
            internals.outside_dispatch_modes(tensor),
            torch.autocast(tensor.device.type, enabled=False),
        ):
            digest = _digest(tensor)
            inputs = torch.stack([digest * 0, *(_digest(t).to(digest) for t in read)])
        constants = [value for value in call.arguments if type(value) in (int, float, bool, str)]
        key = call.func, place, _caller()
        values = tensor.shape, digest, tolerance, written, inputs, constants
        callers = Callers() if self.first else None
        self.steps.append(Step(key, sites.here(), *values, call.has_drawn and place >= 0, callers))

    def add_inputs(self, call: calls.Call) -> None:
        """A second run stops inside its last op, which is therefore compared by its constants."""
        for place, tensor in enumerate(call.inputs if call.func not in _NORMS else ()):
            is_constant = not tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)
            if is_constant and not (
                _unfilled.get(tensor) or any(tensor is t for t in call.written)
            ):
                self._add_step(call, -1 - place, tensor, self._written([tensor]))
        if (
            self.first
            and call.func in _RRELUS
            and not call.written
            and call.options.get("training", any(a is True for a in call.arguments))
        ):
            self.undrawn = sites.here()

    def _note_read(self, call: calls.Call) -> None:
        if self.first and self.read.site < 0:
            self.read = self._written(call.inputs if call.func in _READS else _bounds(call))
            self.first.read = self.read

    def add(self, call: calls.Call) -> None:
        self._note_read(call)
        results, written = list(tensors_in(call.result)), self._written(call.inputs)
        for tensor in call.written if not self.first else results if written.site >= 0 else ():
            self.writes.set(tensor, written if self.first else Write(sites.here(), True))
        for place, tensor in enumerate(results):
            if call.func in _UNFILLED:
                _unfilled.set(tensor, True)
            # What needs no gradient may be memory that nothing has filled yet.
            is_filled = tensor.requires_grad or not self.first
            if call.has_drawn or (tensor.is_floating_point() and is_filled):
                self._add_step(call, place, tensor, written)
            if self.changes_kernels and tensor.is_floating_point():
                key = call.func, place, _caller()
                self.outputs.add(key, tensor, sites.here(), not self.first)
        if not self.first and any(t.requires_grad for t in (*results, *call.written)):
            self.add_inputs(call)

    def first_difference(self, again: "CheckpointRun") -> tuple[Step, bool] | None:
        """The first step of another run that this one has no match for, and whether by shape."""
        known: dict[Any, dict[torch.Size, list[Step]]] = {}
        for step in self.steps if len(self.steps) < _MOST_STEPS else ():
            known.setdefault(step.key, {}).setdefault(step.shape, []).append(step)
        digests = {
            (key, shape): torch.stack([step.digest.cpu() for step in steps])
            for key, by_shape in known.items()
            for shape, steps in by_shape.items()
        }
        has_drifted = False  # After rounding has shown, only shapes are compared.
        for step in again.steps:
            if step.key not in known:
                continue
            table = digests.get((step.key, step.shape))
            if table is not None:
                if has_drifted or _are_close(table, step.digest.cpu(), step.tolerance).any():
                    continue
                if has_drifted := self.changes_kernels and _is_rounding(
                    step, known[step.key][step.shape]
                ):
                    continue
            return step, table is None
        return None

    def error(
        self,
        again: "CheckpointRun | None",
        found: tuple[Step, bool] | None,
        cause: RuntimeError | None,
    ) -> InplaceError:
        """Of this first run. The cause is stock's own error, if it has noticed."""
        facts, cure, site = list[str](), advice.UNKNOWN_STATE, self.site
        words = _SILENT if found else OTHER_NOISE
        if found:
            step, is_by_shape = found
            written = step.written if step.written.site >= 0 else self.read
            if written.site >= 0:
                facts, cure, site = written.account()
            elif step.has_drawn and not is_by_shape:
                cure, words = advice.NOISE, OTHER_NOISE
            elif is_by_shape and step.key[0] in (torch.cat, torch.concat):
                cure = advice.OWN_STATE  # It has grown by what the first run appended.
            what = "result" if step.key[1] >= 0 else "input"
            label = f"The first {what} that differs{' in shape' * is_by_shape} is"
            layer = step.callers.names(None).layer if step.callers else ""
            if not sites.site(step.site).frame or step.site == sites.here():
                facts += [f"  {label} in {layer}"] * bool(layer)  # Its line is that of backward().
            else:
                facts += quote(f"{label}{f' in {layer},' * bool(layer)} at", step.site)
        elif again and again.undrawn >= 0:
            cure, site = advice.EARLY_STOP, again.undrawn
            facts = quote("The last op is at", site)
        elif self.read.site >= 0:
            facts, cure, site = self.read.account()
        elif self.caches_casts:
            cure = advice.joined(advice.AUTOCAST_CACHE, "Otherwise:", cure)
        if advice.UNKNOWN_STATE in cure and self.rebound >= 0:
            facts += quote("A tensor's .data is replaced inside the checkpoint at", self.rebound)
            cure, site = advice.REBOUND, self.rebound
        facts += quote("The checkpoint was called at", self.site)
        if call := engine_call():
            facts += quote("Recomputed by the backward at", sites.here(call))[:1]
        words = stock_errors.headline(cause) if cause else words
        facts += [MISSED] * (cause is None)
        return stock_errors.build(
            words, "recomputation", facts, cure, site, stock=type(cause or RuntimeError())
        )
