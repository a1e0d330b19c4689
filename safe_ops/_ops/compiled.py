"""Our ops under ``torch.compile``, which are stock's ops with a cure for writes inside the graph.

The compiler plans memory itself, so a mask would gain nothing. It also hides what happens to a
result once that has left the graph, so there stock's check must stay in force:

1. If nothing in the graph overwrites what the op has saved, the graph is stock's.
2. Otherwise backward uses a copy, which costs nothing once the writes have been made functional.
   Note [Unchecked readers] in _autograd/readers.py is applied while the graph is traced.
3. Backward is then made to need the tensor's last values too. The graph therefore saves those, and
   autograd checks them for a write that comes after the graph.

Dynamo cannot trace any of that. It is given operators, which are opened up later, when AOTAutograd
runs the graph with real autograd nodes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import functions, producers, reader_hooks, readers
from .._autograd.graph import OwnHook
from .._autograd.readers import Watch
from .._kernels.operators import operator
from .._torch import hooks
from .._torch import stock as original

_library = torch.library.Library("safe_ops", "FRAGMENT")


@internals.never_compiled
def _on_new_context(ctx: Any, *_: Any) -> None:
    """A trace does not show who holds a tensor, so a custom Function could have any of them."""
    if internals.in_tracing_mode() and not functions.is_ours(ctx):
        readers.note_block()


@functools.cache
def _install() -> None:
    reader_hooks.install()
    hooks.FUNCTION_CONTEXTS.install(_on_new_context)


def _composite(function: Callable[[Tensor], None]) -> Any:
    _library.define(f"{function.__name__}(Tensor(a!) tensor) -> ()")
    _library.impl(
        function.__name__, internals.never_compiled(function), "CompositeImplicitAutograd"
    )
    return getattr(torch.ops.safe_ops, function.__name__).default


@operator("(Tensor grad, Tensor needed) -> Tensor", lambda grad, _: grad.new_empty(()))
def one_that_needs(grad: Tensor, needed: Tensor) -> Tensor:
    """The number 1. The compiler cannot see into this, nor run it before it has the gradient."""
    return grad.new_ones(())


def _needing_last_values(saved: list[tuple[Tensor, Watch]], grads: Any) -> Any:
    (grad,) = grads
    for tensor, watch in saved if grad is not None else ():
        if watch.is_overwritten():
            grad = grad * one_that_needs(grad.detach()[(slice(1),) * grad.dim()], tensor)
    return (grad,)


@_composite
def before_write_(input: Tensor) -> None:
    _install()
    if torch.is_grad_enabled():
        producers.copy_for_producer(input)


@_composite
def after_op_(out: Tensor) -> None:
    _install()
    node = internals.base_of(out).grad_fn if torch.is_grad_enabled() else None
    if node and (saved := producers.copy_in_graph(internals.inner_node(node))):
        node.register_prehook(OwnHook(_needing_last_values, saved))


def run(stock: Callable[[], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """stock runs an op whose last node alone saves a tensor that the program can reach."""
    if inplace:
        before_write_(input)
    out = stock()
    after_op_(out)
    return out


def run_activation(formula: str, input: Tensor, inplace: bool, *constants: float) -> Tensor:
    stock = getattr(original, formula)
    if inplace and formula == "leaky_relu" and constants[0] < 0:  # Stock's backward refuses this.
        return overwrite(input, stock(input.clone(), *constants))
    return run(lambda: stock(input, *constants, inplace), input, inplace)


def overwrite(input: Tensor, values: Tensor) -> Tensor:
    """Finish an op that is in place only by this copy, which the compiler removes again."""
    before_write_(input)
    return input.copy_(values)
