"""Lets the input and the output of a module that has backward hooks be written.

Stock hands on views that may not be. Here the module gets its input's own memory under a history
of its own, and a write is carried back to the input when the module returns. hooked_outputs.py sees
to the output. Values are then those of the program with no hook, and hooks see what they would
beside out-of-place ops.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd import graph
from ..._autograd.functions import OwnFunction
from ..._autograd.tensors import storage_of
from ..._kernels import layout
from ..._saved import sites
from ..._torch import hooks
from .. import active, functions, observation
from . import hooked_outputs

_LOANS = "safe_ops_loans"


class _Adopt(OwnFunction):
    """Gives a tensor the history of another, which has the same values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.is_view = internals.base_of(tensor) is not tensor
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(grad) if ctx.is_view else None, grad


class _Alias(OwnFunction):
    """The same memory under the present history, which later writes do not change."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _adopt(tensor: Tensor, source: Tensor) -> Tensor:
    with internals.keeping_version(tensor):
        _Adopt.apply(tensor, source)
    tensor.grad_fn  # noqa: B018  A view notes the version at which this was last read.
    return tensor


@dataclass
class _Loan:
    original: Tensor
    base: Tensor  # The same memory, under the hook's node.
    node: Any
    lent: Tensor  # A view of base, so that it can be banned once the module has returned.
    twin: Tensor | None = None  # What forward hooks are shown in its place.
    twin_version: int = 0

    def stands_for(self, result: Any) -> bool:
        is_twin = result is self.twin and result is not None
        return result is self.lent or (
            is_twin and internals.version_of(result) == self.twin_version
        )

    def is_written(self) -> bool:
        return self.base.grad_fn is not self.node


def _can_lend(tensor: Tensor) -> bool:
    """Otherwise stock's view stays, and a write to it fails as it would with no hook."""
    is_writable = not (internals.base_of(tensor).is_leaf or internals.is_restricted_view(tensor))
    return bool(storage_of(tensor)) and is_writable and not layout.may_overlap(tensor)


def _set_up_inputs(stock: Callable[..., Any], policy: Any, hook: Any, args: Any) -> Any:
    reader = observation.Observed(policy.engine)
    for name in ("user_hooks", "user_pre_hooks"):
        setattr(hook, name, list(map(reader.wrap, getattr(hook, name))))
    with functions.giving_hooks(lambda t: t.detach() if _can_lend(t) else t):
        given = list(stock(hook, args))
    loans = []
    for place, (original, base) in enumerate(zip(args, given, strict=True)):
        if (
            isinstance(base, Tensor)
            and base.requires_grad
            and base is not original
            and internals.base_of(base) is base
        ):
            given[place] = policy.note_cured(base.view_as(base), "hooked_output")
            loans.append(_Loan(original, base, base.grad_fn, given[place]))
    setattr(hook, _LOANS, loans)
    if len(loans) == 1 and internals.has_forward_hooks(hook.module, or_global=False):
        _rewind_for_forward_hooks(policy, hook.module, loans[0])
    return tuple(given)


def _rewind_for_forward_hooks(policy: Any, module: torch.nn.Module, loan: _Loan) -> None:
    """After an in-place activation, show forward hooks its input as it was, as SHAP needs."""
    old_values, history = policy.old_values(loan.base), _Alias.apply(loan.base)

    def rewind(_: Any, args: Any, result: Any) -> Any:
        if args and not any(argument is loan.lent for argument in args):
            return None  # A call on another thread.
        handle.remove()
        if result is not loan.lent or not loan.is_written():
            return None
        loan.twin, before = result.clone(), _adopt(old_values(), history)
        loan.twin_version = internals.version_of(loan.twin)
        with contextlib.suppress(RuntimeError):  # The module has kept it.
            torch.utils.swap_tensors(result, before)
            loan.lent = before
        return loan.twin

    handle = module.register_forward_hook(rewind, prepend=True, always_call=True)


def _check_sole_route(loan: _Loan, loans: list[_Loan], outputs: list[Tensor]) -> None:
    """The module must not have reached what it wrote in some other way, with the old history."""
    first, storage = internals.sequence_number(loan.node), storage_of(loan.base)
    old = {tensor.grad_fn for tensor in (loan.original, internals.base_of(loan.original))}
    made = graph.walk([t.grad_fn for t in (*outputs, loan.base) if t.grad_fn], set(), first + 1)
    is_twice = sum(storage_of(other.base) == storage for other in loans) > 1
    if is_twice or any(source in old for node in made for source, _ in node.next_functions):
        raise hooked_outputs.refusal(sites.here(), "and the module also reaches it by another name")


def _set_up_outputs(stock: Callable[..., Any], policy: Any, hook: Any, result: Any) -> Any:
    loans: list[_Loan] = vars(hook).pop(_LOANS, [])
    listed = result if isinstance(result, tuple) else (result,)
    outputs = [value for value in listed if isinstance(value, Tensor)]
    written = [loan for loan in loans if loan.is_written()]
    for loan in written:
        _check_sole_route(loan, loans, outputs)
    returned = next((loan for loan in written if loan.stands_for(result)), None)
    for loan in written:
        if loan is not returned:
            _adopt(loan.original, loan.base)
    if returned:  # With no hook, the module would have returned its input itself.
        with functions.giving_hooks(Tensor.detach):
            result = _adopt(returned.original, stock(hook, result))
    else:
        result = _give_outputs(stock, policy, hook, result, loans)
    for loan in loans:
        internals.allow_writes(loan.lent, False)
        if (
            internals.holders_of(loan.base) > 2 and loan is not returned
        ):  # Other views escape the ban.
            is_written = internals.watch_version(loan.original)
            hooked_outputs.Divergence(is_written, [loan.base], loan.original.grad_fn)
    return result


def _give_outputs(
    stock: Callable[..., Any], policy: Any, hook: Any, result: Any, loans: list[_Loan]
) -> Any:
    def set_up(replace: Callable[[Tensor], Tensor]) -> Any:
        with functions.giving_hooks(replace):
            return stock(hook, result)

    lenders = {storage_of(loan.base): loan.original for loan in loans}
    return hooked_outputs.give(policy, hook.module, lenders, set_up)


def _if_curing(cure: Callable[..., Any]) -> Callable[..., Any]:
    def set_up(stock: Callable[..., Any], hook: Any, values: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
            return stock(hook, values)
        policy = active.policy()
        if not (policy and policy.cures) or internals.in_dual_level():
            return stock(hook, values)
        return cure(stock, policy, hook, values)

    return set_up


_SET_UP = _if_curing(_set_up_inputs), _if_curing(_set_up_outputs)


def install() -> hooks.Hook:
    hooks.BACKWARD_HOOK_SETUP.install(*_SET_UP)
    return hooks.BACKWARD_HOOK_SETUP
