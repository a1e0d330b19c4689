"""``recompute()``: what cheap ops can rebuild from tensors that are kept anyway is not kept."""

import functools
import operator
import os
import threading
import warnings
from typing import Any, overload

import torch

from .._autograd import reader_hooks, readers
from .._build import first_use
from .._kernels import backends
from .._saved import engines, identities, native, stack
from .._saved.blocks import FunctionT, Scope
from .._saved.native import NativeEngine, Recorder
from .._torch import hooks
from .._torch.probes import Trial
from . import losses

CHECKPOINTED = (
    "the layers run under checkpoints or other saved-tensor hooks, which it leaves alone. Switch "
    "gradient checkpointing off, or do without recompute()."
)
NOT_CHEAP = (
    "no cheap op rebuilds what was saved. That is so for matrix products and ReLU, which convert() "
    "helps, and inside a reentrant checkpoint, a custom Function or torch.compile's own backend."
)
_blocks_to_go = 3


def _replaces_allocator() -> bool:
    choice = os.environ.get("SAFE_OPS_ALLOCATOR") or None
    if choice not in (None, "stock"):
        raise ValueError(f"SAFE_OPS_ALLOCATOR is {choice!r}. Set it to 'stock', or unset it.")
    return choice is None


def _prepare(engine: NativeEngine) -> list[tuple[list[hooks.Hook], Trial]]:
    extension = backends.extension()
    if _replaces_allocator():
        hooks.CPU_ALLOCATOR.install(extension)
    losses.install(extension)
    reader_hooks.install()
    needed = [hooks.SAVED_TENSOR_HOOKS, hooks.HOOK_STACK_FUNCTIONS]
    needed += [*engine.hooks_for_recompute(), *identities.install()]
    return [(needed, Trial(functools.partial(Recomputer, engine.recorder), rebuilds=True))]


@functools.cache
def _choose(may_be_native: bool) -> Recorder | None:
    if may_be_native:
        with first_use.lock:
            reason = engines.why_not_native("recompute", _prepare)
    elif native.IS_SUPPORTED:
        reason = "it needs the C++ extension (python -m safe_ops says why that is not in use)"
    else:
        reason = f"it needs torch 2.11 or later, and this is {torch.__version__}"
    if not reason:
        return native.load().recorder
    message = f"safe_ops.recompute() will keep all that stock PyTorch keeps, because {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return None


def recorder() -> Recorder | None:
    """None where the native engine cannot run. The first such call warns."""
    return _choose(engines.may_be_native())


def _warn_if_idle(dropped: int, kept: int, had_hooks: bool) -> None:
    """Once a process's first blocks have all dropped next to nothing, though much was saved."""
    global _blocks_to_go
    if _blocks_to_go and (had_hooks or kept + dropped >= 1 << 20):
        _blocks_to_go = _blocks_to_go - 1 if dropped * 100 <= kept else 0
        if dropped * 100 <= kept and not _blocks_to_go:
            cause = CHECKPOINTED if had_hooks else NOT_CHEAP
            message = f"safe_ops.recompute() has saved no memory, because {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=5)


class Recomputer(Scope):
    """What :func:`recompute` returns. Backward may come after the block.

    Write ``with recompute():`` around the forward, put ``@recompute`` on a function, or call
    ``start()`` and later ``stop()``. It does nothing until then. ``dropped_bytes`` is its saving.
    """

    def __init__(self, chosen: Recorder | None = None) -> None:
        super().__init__("recompute")
        self._chosen = chosen  # A probe brings the recorder that it is trying.
        self._dropped, self._open = 0, threading.local()

    @property
    def dropped_bytes(self) -> int:
        """Those that it has not kept so far, over all the times that it was started."""
        tally, before = vars(self._open).get("count", (None, 0))
        return self._dropped + (tally()[0] - before if tally else 0)

    def _begin(self) -> Any:
        if not (chosen := self._chosen or recorder()):
            return None
        block = stack.start(stack.Block(dropper=chosen))
        chosen.start()
        count = chosen.tally, (tally := chosen.tally())[0]
        is_outermost = vars(self._open).setdefault("count", count) is count
        return block, chosen, is_outermost and tally, readers.latest_block()

    def _end(self, token: Any) -> None:
        if not token:
            return
        block, chosen, before, latest_block = token
        stack.stop(block)
        chosen.stop()
        if before:
            dropped, kept = map(operator.sub, chosen.tally(), before)
            self._dropped += dropped
            del self._open.count
            if not self._chosen:
                _warn_if_idle(dropped, kept, readers.latest_block() != latest_block)


@overload
def recompute(function: FunctionT, /) -> FunctionT: ...
@overload
def recompute() -> Recomputer: ...
def recompute(function: Any = None, /) -> Any:
    """Keep less for backward, in any model, with the same gradients.

    The result of an activation, a norm, a cast or the like is not kept if it can be rebuilt
    from tensors that are kept anyway. Matrix products, convolutions and attention never run
    twice. Only the forward need be inside the block. Use this as a context manager, as a
    decorator, or through ``start()`` and ``stop()``.

    >>> x = torch.zeros(2, requires_grad=True)
    >>> with recompute():
    ...     loss = torch.nn.functional.gelu(x).square().sum()
    >>> loss.backward()
    """
    return Recomputer() if function is None else Recomputer()(function)
