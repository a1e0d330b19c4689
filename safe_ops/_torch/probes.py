"""Tiny programs, each of which passes only if one hook of hooks.py does its job.

They call backward nodes directly. Starting the autograd engine would start the GPU's driver and
threads, after which the process could no longer fork its workers.
"""

import ctypes
import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from . import private
from .core import address_of
from .stock import rectify


class Trial(NamedTuple):
    """The feature that a probe is to run under."""

    block: Callable[[], AbstractContextManager[Any]]
    rebuilds: bool = False  # Whether it is recompute(), which covers what it rebuilds from.
    assign: Any = None  # Sets an attribute of a layer's class.
    run_node: Any = None  # The extension's function that runs a node as the engine would.


def _leaf() -> Tensor:
    return torch.ones(4, requires_grad=True)


def _gradient(out: Tensor) -> Tensor:
    with torch.no_grad():
        grads = out.grad_fn(torch.ones_like(out))  # type: ignore[misc, operator]
    return grads[0] if isinstance(grads, tuple) else grads


def _is_refused(program: Callable[[], object]) -> bool:
    try:
        program()
    except RuntimeError as error:
        return hasattr(error, "kind")  # Only our own errors have one.
    return False


def _slope_after(trial: Trial, write: Callable[[Tensor], object]) -> list[float]:
    """Save a factor of 2, or a result that is rebuilt from it, and then write to the factor."""
    factor = nn.Parameter(torch.full((4,), 2.0), requires_grad=False)
    with trial.block():
        out = _leaf() * (factor * 1 if trial.rebuilds else factor)
    write(factor)
    return _gradient(out).unique().tolist()


def _zero_unseen(tensor: Tensor) -> None:
    """Zero one element, and ask the storage for nothing, as CUDA's optimizers do not."""
    ctypes.memset(address_of(tensor), 0, tensor.itemsize)


def _zero_through_a_pointer(tensor: Tensor) -> None:
    ctypes.memset(tensor.data_ptr(), 0, tensor.itemsize)


@functools.cache
def _writing_ops() -> tuple[Any, ...]:
    library = torch.library.Library("safe_ops_probe", "FRAGMENT")
    library.define("declared(Tensor(a!) tensor) -> ()")
    # A kernel that custom_op wraps would import the compiler, so the CPU gets a bare one.
    custom = torch.library.custom_op(
        "safe_ops_probe::custom",
        _zero_unseen,
        mutates_args=["tensor"],
        device_types="cuda",
        schema="(Tensor(a!) tensor) -> ()",
    )
    for name in ("declared", "custom"):
        library.impl(name, _zero_unseen, "CPU")
    return torch.ops.safe_ops_probe, library, custom


def class_forward_is_called(trial: Trial) -> bool:
    layer = type("Layer", (nn.Identity,), {})()
    trial.assign(type(layer), "forward", lambda _, input: input + 1)
    return layer.forward(1) == 2 if private.has_global_module_hooks() else layer(1) == 2


def relu_is_patched(trial: Trial) -> bool:
    with trial.block():
        out = rectify(_leaf())
    return out.grad_fn is not None and not hasattr(out.grad_fn, "_raw_saved_result")


def unpack_hook_keeps_the_patch(trial: Trial) -> bool:
    outs = []

    def unpack(tensor: Tensor) -> Tensor:
        with torch.enable_grad():
            outs.append(rectify(_leaf()))
        return tensor

    with trial.block(), saved_tensors_hooks(Tensor.detach, unpack):
        out = _leaf().sin()
    _gradient(out)
    return not hasattr(outs[0].grad_fn, "_raw_saved_result")


def op_is_cured(trial: Trial) -> bool:
    return _slope_after(trial, Tensor.zero_) == [2] and (
        not trial.rebuilds or result_is_rebuilt(trial)
    )


def other_hooks_are_joined(trial: Trial) -> bool:
    factor = torch.full((4,), 2.0)
    with trial.block():
        with disable_saved_tensors_hooks("Ours must step aside, as for torch.func."):
            pass
        with saved_tensors_hooks(lambda t: t, lambda t: t):
            out = _leaf() * factor
    factor.zero_()
    return trial.rebuilds or bool(_gradient(out).all())


class _Scale(torch.autograd.Function):
    """It works in place on a view, since Python can call no other Function's node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def ctx_attribute_is_cured(trial: Trial) -> bool:
    base, factor = _leaf() * 1, torch.full((4,), 2.0)
    with trial.block():
        _Scale.apply(base[:], factor)
    factor.zero_()
    return _gradient(base).tolist() == [2] * 4


def tensor_hook_is_observed(trial: Trial) -> bool:
    leaf = _leaf()
    with trial.block():
        handle = leaf.register_hook(print)
    return handle.hooks_dict_ref()[handle.id] is not print


def backward_is_followed(trial: Trial) -> bool:
    """Running this one would start the engine, so it only looks at what both callers would call."""
    name = "_engine_run_backward"
    callers: list[Any] = [torch.autograd.backward, torch.autograd.grad]
    return all(
        name in caller.__code__.co_names and hasattr(caller.__globals__[name], "__wrapped__")
        for caller in map(inspect.unwrap, callers)
    )


class _Keep(_Scale):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return x.clone()


def saved_parameter_is_itself(trial: Trial) -> bool:
    weight = nn.Parameter(torch.ones(4))
    with trial.block():
        out = _Keep.apply(_leaf(), weight)
    return out.grad_fn.saved_tensors[0] is weight


def piece_may_be_written(trial: Trial) -> bool:
    whole = _leaf() * 1
    with trial.block():
        for pieces in (whole.chunk(2), whole.split([1, 3]), whole.unbind()):
            pieces[0].mul_(2)
    return whole.tolist() == [8, 2, 1, 1]


def hooked_output_may_be_written(trial: Trial) -> bool:
    if private.has_global_module_hooks():  # They must not be shown a module of ours.
        return True
    layer = nn.Softsign()
    layer.register_full_backward_hook(lambda *_: None)
    with trial.block():
        return layer(_leaf()).mul_(2).tolist() == [1] * 4


def stocks_error_is_explained(trial: Trial) -> bool:
    with trial.block():
        return _is_refused(_leaf().zero_)


def declared_write_is_cured(trial: Trial) -> bool:
    return _slope_after(trial, _writing_ops()[0].declared) == [2]


def custom_op_is_cured(trial: Trial) -> bool:
    custom = _writing_ops()[0].custom
    return _slope_after(trial, lambda factor: custom(factor[:1])) == [2]


def pointer_write_is_cured(trial: Trial) -> bool:
    return _slope_after(trial, _zero_through_a_pointer) == [2]


def new_memory_is_followed(trial: Trial) -> bool:
    def refill(factor: Tensor) -> None:  # As FSDP does. Backward is to see the new values.
        for size in (0, factor.nbytes):
            factor.untyped_storage().resize_(size)
        factor.data.fill_(3)

    grown = _slope_after(trial, lambda factor: _zero_through_a_pointer(factor.resize_(64)))
    return grown == [2] and (trial.rebuilds or _slope_after(trial, refill) == [3])


def _recomputes_in_a_hook(trial: Trial, change: Callable[[Tensor], object]) -> bool:
    table = torch.ones(4)

    def unpack(_: None) -> Tensor:
        with torch.enable_grad():
            return (_leaf() + table).detach()

    with trial.block(), saved_tensors_hooks(lambda _: None, unpack):
        out = (_leaf() + table).sin()
    change(table)
    return _is_refused(lambda: _gradient(out))


def stale_read_in_a_hook_is_refused(trial: Trial) -> bool:
    return _recomputes_in_a_hook(trial, Tensor.zero_)


def rebound_read_is_refused(trial: Trial) -> bool:
    return _recomputes_in_a_hook(trial, lambda table: setattr(table, "data", table + 1))


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with torch.enable_grad():
            ctx.function(ctx.saved_tensors[0])
        return grad, None


def stale_read_in_a_function_is_refused(trial: Trial) -> bool:
    table = torch.ones(4)
    with trial.block():
        out = _Recompute.apply(_leaf(), lambda x: x + table)
    table.zero_()
    return _is_refused(lambda: trial.run_node(out))


def result_is_rebuilt(trial: Trial) -> bool:
    with trial.block():
        kept = _leaf().cumsum(0)
        result, side = kept * 2, kept.sin()
        memory, out = weakref.ref(result.untyped_storage()), _leaf() * result
        del result
    return memory() is None and side is not None and _gradient(out).tolist() == [2, 4, 6, 8]


def freed_source_is_kept(trial: Trial) -> bool:
    return _slope_after(trial, lambda factor: factor.untyped_storage().resize_(0)) == [2]
