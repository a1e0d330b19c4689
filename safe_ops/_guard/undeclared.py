"""A custom Function that overwrites an input, and does not call ``mark_dirty()``.

That input then keeps a history which no longer leads to its values. Stock notices only by luck,
if an earlier op has saved the tensor, and a guard may cure that op. So we give the input a new
history, whose backward raises. Only an op that reads the input after the write can reach it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd.functions import OwnFunction
from .._autograd.tensors import storage_of
from .._saved import records, sites
from . import advice, errors
from .explain import calls

writers = calls.Notes()  # The name of the Function that has overwritten each tensor.


class FalseHistory(OwnFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: str, written: int) -> Tensor:
        ctx.fault = function, written, sites.here()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if not grad.any():  # Only other parts of a larger tensor were read.
            return grad, None, None
        function, written, called = ctx.fault
        site = written if written >= 0 else called
        facts = [*errors.quote("Overwritten at", site), f"  Written by the forward of {function}"]
        words = f"{errors.STOCKS_WORDS}, and a later op has used it with its old history."
        cure = advice.UNDECLARED.format(function=function)
        raise errors.InplaceError(
            errors.compose(words, facts, "undeclared_write", cure),
            sites.site(site).frame,
            kind="undeclared_write",
            fault_line=errors.first_known(site),
        )


def _watch(policy: Any, tensor: Tensor) -> Callable[[], int | None]:
    """A function that gives the site of a write which has changed the tensor, or None."""
    version = internals.version_of(tensor)
    if not (policy.is_careful or tensor.is_cpu):  # Comparing values would stall a GPU.
        return lambda: None if internals.version_of(tensor) == version else -1
    record, has_changed = policy.hold(tensor, keeps=False), policy.watch_unheard(tensor)

    def written_at() -> int | None:
        is_lost = record.loss() and record.version_moved()
        is_changed = is_lost or records.differs(record, record.copy(), record.live())
        return record.culprit().site if is_changed or has_changed() else None

    return policy.engine.unobserved(written_at)


def watch_inputs(ctx: Any, policy: Any, inputs: Iterable[Tensor]) -> Callable[[], None]:
    """Call this before the Function's forward, and the result after it. A leaf has no history."""
    watches = [
        (tensor, _watch(policy, tensor))
        for tensor in inputs
        if tensor.requires_grad and storage_of(tensor) and not internals.base_of(tensor).is_leaf
    ]

    def finish() -> None:
        dirty = set(map(storage_of, ctx.dirty_tensors or ()))
        name = internals.function_of(ctx).__name__
        for tensor, written_at in watches:
            if storage_of(tensor) not in dirty and (site := written_at()) is not None:
                writers.set(tensor, name)
                is_banned = internals.is_restricted_view(tensor)
                target = internals.base_of(tensor) if is_banned else tensor
                with torch.enable_grad(), internals.keeping_version(target):
                    FalseHistory.apply(target, name, site)

    return finish
