"""Checks one case against stock, and then times it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from .._autograd.tensors import storage_of
from .cases import Case, Op
from .timing import Seconds, race_in_full, room_in_the_heap


class Disagreement(Exception):
    """Our result is not stock's, so its time would mean nothing."""


@dataclass(frozen=True)
class Figures:
    """The keys are "eager", "safe_ops" and, if it was asked for, "torch.compile"."""

    forward: dict[str, Seconds]
    both: dict[str, Seconds]  # Forward plus backward.
    saved_bytes: dict[str, int]
    bandwidth_share: float

    def speedup(self, way: str = "safe_ops") -> float | None:
        return self.both["eager"].total / self.both[way].total if way in self.both else None


def _both_ways(op: Op, inputs: list[Tensor], leaves: list[Tensor], grad: Tensor) -> list[Tensor]:
    out = op(*inputs)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def _compare(case: Case, inputs: list[Tensor], leaves: list[Tensor], grad: Tensor) -> None:
    results = []
    for op in (case.ours, case.oracle or case.stock):
        torch.manual_seed(0)
        results.append(_both_ways(op, inputs, leaves, grad))
    for number, (got, wanted) in enumerate(zip(*results, strict=True)):
        if case.is_exact:
            agrees = torch.equal(got, wanted)
        else:  # A few elements may fall on the other side of zero.
            error = (got.float() - wanted.float()).norm()
            agrees = bool(error <= 0.02 * (wanted.float().norm() + grad.float().norm()))
        if not agrees:
            raise Disagreement(f"its {'gradient' if number else 'result'} differs from stock's")


def _saved_bytes(op: Op, inputs: list[Tensor]) -> int:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda t: t):
        op(*inputs)
    return sum({storage_of(t): t.untyped_storage().nbytes() for t in saved}.values())


def measure(
    case: Case, x: Tensor, seconds: float, *, compiled: bool = False, forward_too: bool = True
) -> Figures:
    _held = room_in_the_heap()
    inputs = [x.requires_grad_(), *case.operands(x)]
    leaves, grad = [t for t in inputs if t.requires_grad], torch.randn_like(case.stock(*inputs))
    _compare(case, inputs, leaves, grad)
    ops = {"eager": case.stock, "safe_ops": case.ours}
    saved = {way: _saved_bytes(op, inputs) for way, op in ops.items()}
    if compiled:
        torch.compiler.reset()
        # Dynamo skips a bare function of torch, so give it one of its own to compile.
        ops["torch.compile"] = torch.compile(lambda *args: case.stock(*args), fullgraph=True)
    # Each gets its gradient in the layout of its own result, as it would from the next layer.
    grads = {way: torch.empty_like(op(*inputs)).copy_(grad) for way, op in ops.items()}
    rivals = {
        way: functools.partial(_both_ways, op, inputs, leaves, grads[way])
        for way, op in ops.items()
    }
    both = race_in_full({**rivals, "copy": x.detach().clone}, seconds, x.device)
    forwards = {way: functools.partial(op, *inputs) for way, op in ops.items()}
    forward = race_in_full(forwards, seconds / 2, x.device) if forward_too else {}
    # The least that forward and backward must read and write. A copy moves x twice.
    moved = sum(t.nbytes for t in inputs) + 2 * grad.nbytes + (1 + case.rereads_input) * x.nbytes
    share = moved / both["safe_ops"].total / (2 * x.nbytes / both.pop("copy").total)
    return Figures(forward, both, saved, share)
