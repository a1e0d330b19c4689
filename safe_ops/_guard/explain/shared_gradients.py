"""Finds a custom backward, or a tensor's hook, that overwrites a gradient which is shared.

The backward is given copies of its gradients. If anything still holds an original once the engine
has let go of it, another branch shares that gradient, and a write to the copy is a fault.
The elements of an expanded gradient share their memory with each other.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _torch as internals
from ..._autograd.graph import OwnHook, engine_call
from ..._autograd.tensors import storage_of
from ..._saved import records
from .. import advice, errors, functions
from ..errors import quote
from . import stock_errors


def _is_expanded(grad: Tensor) -> bool:
    return any(
        size > 1 and not stride for size, stride in zip(grad.shape, grad.stride(), strict=True)
    )


def _copy_of(grad: Tensor, policy: Any) -> Tensor:
    """Unless the write is to be cured, it stays expanded, which decides the order of sums."""
    if policy.cures or not _is_expanded(grad):
        return grad.clone()
    return records.unexpanded(grad, grad.stride()).clone().expand_as(grad)


def _given() -> list[Tensor]:
    call = engine_call()
    return internals.backward_gradients(call) if call else []


def _check(saved: Any, owner: str, policy: Any) -> bool:
    """Say whether the copy has been written."""
    if not policy.engine.unobserved(records.differs)(
        saved.record, saved.record.copy(), saved.live()
    ):
        return False
    written = saved.culprit().site
    facts = [*quote("Overwritten at", written), f"  It is the incoming gradient of {owner}"]
    facts += [errors.describe(None, saved.record.shape), errors.MISSED]
    words = "backward has overwritten a gradient whose memory is shared."
    policy.report(
        stock_errors.build(words, "backward_write", facts, advice.BACKWARD_WRITE, written)
    )
    return True


def watched_hook(hook: Callable[..., Any], identity: int, policy: Any) -> Callable[..., Any]:
    """identity is that of the tensor, which its hook must not keep alive."""

    @functools.wraps(hook, updated=())
    @internals.never_compiled
    def watched(grad: Any) -> Any:
        call = engine_call()
        # The engine holds the gradient once, and once more if it is to return it.
        held = 1 + bool(call and identity in map(id, internals.backward_inputs(call)))
        if not storage_of(grad) or not _is_shared(grad, _given(), held):
            return hook(grad)
        copy = _copy_of(grad, policy)
        saved, result = policy.pack(copy), hook(copy)
        return copy if _check(saved, "a hook", policy) and result is None else result

    return watched


def _is_shared(grad: Tensor, given: list[Tensor], held: int = 0) -> bool:
    """held counts the references that the engine still has."""
    if _is_expanded(grad):
        return True
    storage = grad.untyped_storage()
    # The caller's own gradient is held by the engine's root, and by its list of arguments.
    if internals.holders_of(grad) > 1 + held + 2 * any(grad is root for root in given):
        return True
    base = internals.base_of(grad)
    if grad.nbytes < storage.nbytes() or any(storage_of(g) == storage_of(grad) for g in given):
        return False  # Other parts of a larger gradient are not its business.
    is_view = base is not grad
    return internals.tensors_on(storage) > 1 + is_view or (
        is_view and internals.holders_of(base) > 2
    )


def watch(ctx: Any, policy: Any) -> None:
    originals: list[Any] = []

    def substitute(grads: tuple[Any, ...]) -> tuple[Any, ...]:
        originals[:] = [grad if storage_of(grad) else None for grad in grads]
        return tuple(
            grad if kept is None else _copy_of(grad, policy)
            for grad, kept in zip(grads, originals, strict=True)
        )

    def around(ctx: Any, backward: Callable[..., Any], grads: Any) -> Any:
        given = _given()
        copies = grads[0] if grads and isinstance(grads[0], list) else grads
        shared = [
            policy.pack(copy)
            for copy, grad in zip(copies, originals, strict=False)
            if grad is not None
            and (_is_shared(grad, given) or sum(grad is other for other in originals) > 1)
        ]
        originals.clear()
        results = backward(*grads)
        for saved in shared:
            _check(saved, internals.function_of(ctx).__name__, policy)
        return results

    ctx.register_prehook(OwnHook(substitute))
    functions.surround_backward(ctx, around)
