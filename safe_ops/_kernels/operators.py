"""The ``torch.ops.safe_ops`` operators: a backend's kernels, on tensors of any layout.

Being operators, they are visible to the profiler, dispatch modes and ``torch.compile``.
They are private and record no gradient, and those that write leave the version counter
to the autograd Function that calls them.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from . import layout
from .backends import backend_for
from .formulas import FORMULAS

_library = torch.library.Library("safe_ops", "FRAGMENT")
_functions: dict[Any, Callable[..., Any]] = {}


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as an operator, and replace it with that operator."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, internals.never_compiled(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"safe_ops::{name}", fake, lib=_library)
        registered = getattr(torch.ops.safe_ops, name).default
        _functions[registered] = function
        return registered

    return register


def direct(op: Any) -> Callable[..., Any]:
    """An operator that writes nothing, without the dispatcher unless something is watching."""
    return op if internals.in_dispatch_mode() or internals.is_profiling() else _functions[op]


def kernels_for(*tensors: Tensor) -> Any:
    """The first tensor's kernels, once it is sure that they can read all of these."""
    device = tensors[0].device
    if not tensors[0].is_floating_point() or tensors[0].element_size() < 2:
        raise TypeError(f"safe_ops: no kernel takes type {tensors[0].dtype}")
    for tensor in tensors:
        if tensor.device != device:
            raise RuntimeError(f"safe_ops: tensors are on {device} and {tensor.device}")
    return backend_for(device).kernels


def check_bytes(name: str, tensor: Tensor, count: int) -> None:
    if tensor.dtype != torch.uint8 or tensor.shape != (count,):
        raise RuntimeError(
            f"safe_ops: {name} must hold {count} elements of type uint8, "
            f"but has shape {list(tensor.shape)} and type {tensor.dtype}"
        )


def new_order(order: layout.Order) -> Tensor:
    """An order as a tensor, so that it is saved, offloaded and recomputed with its mask."""
    return torch.tensor(order, dtype=torch.uint8, device="cpu")


def fake_order(x: Tensor) -> Tensor:
    return x.new_empty(x.dim(), dtype=torch.uint8, device="cpu")


def read_order(order: Tensor, dims: int) -> list[int]:
    check_bytes("order", order, dims)
    with internals.outside_transforms():
        listed = order.tolist()
    if sorted(listed) != list(range(dims)):
        raise RuntimeError(f"safe_ops: {listed} is no order of {dims} dimensions")
    return listed


def _new_mask(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


@contextlib.contextmanager
def _writing(out: Tensor, order: layout.Order) -> Iterator[Tensor]:
    """A flat tensor whose contents end up in out."""
    target = out.data.permute(order)  # .data has a version counter of its own.
    flat = target.contiguous().view(-1)
    yield flat
    if not target.is_contiguous():
        target.copy_(flat.view(target.shape))


def _map(
    kernels: Any,
    formula: str,
    a: float,
    b: float,
    x: Tensor,
    other: Tensor | None,
    repeat: int,
    out: Tensor,
    mask: Tensor,
    order: layout.Order,
) -> None:
    if not x.numel():
        return
    if out is not x and layout.is_plain(out, order):
        source, flat = layout.flatten(x, order), layout.flatten(out, order)
        return kernels.map(formula, a, b, source, other, repeat, flat, mask)
    with _writing(out, order) as flat:
        source = flat if out is x else layout.flatten(x, order)
        kernels.map(formula, a, b, source, other, repeat, flat, mask)


def _activate(
    x: Tensor, out: Tensor, operand: Tensor | None, formula: str, a: float, b: float
) -> tuple[Tensor, Tensor]:
    row = FORMULAS[formula]
    wanted = torch.bool if row.gate else x.dtype if row.binary else None
    if (None if operand is None else operand.dtype) != wanted:
        raise RuntimeError(f"safe_ops: {row.name} needs an operand of type {wanted}")
    kernels = kernels_for(x) if operand is None else kernels_for(x, operand)
    order, mask = layout.order_of(out), _new_mask(x)
    saved_order = new_order(order)
    other, repeat = None, 1
    if operand is not None and row.gate:
        flags = layout.flatten(operand.expand(x.shape), order)
        kernels.pack(flags, row.gate == "block", mask)
    elif operand is not None:
        shared = internals.storage_id(operand) == internals.storage_id(out)
        other, repeat = layout.flatten_broadcast(
            operand.clone() if shared else operand, x.shape, order
        )
    _map(kernels, formula, a, b, x, other, repeat, out, mask, order)
    return mask, saved_order


_ACTIVATE = "Tensor? operand, str formula, float a, float b"


@operator(
    f"(Tensor x, {_ACTIVATE}) -> (Tensor, Tensor, Tensor)",
    lambda x, operand, formula, *_: (
        FORMULAS[formula].empty_result(x, operand),
        _new_mask(x),
        fake_order(x),
    ),
)
def activate(x: Tensor, operand: Any, formula: str, *constants: float) -> tuple[Tensor, ...]:
    """A formula's result, its mask, and the order of the bits in that mask."""
    out = FORMULAS[formula].empty_result(x, operand)
    return out, *_activate(x, out, operand, formula, *constants)


@operator(
    f"(Tensor(a!) x, {_ACTIVATE}) -> (Tensor, Tensor)", lambda x, *_: (_new_mask(x), fake_order(x))
)
def activate_(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _activate(x, x, *arguments)


@operator(
    "(Tensor grad, Tensor mask, Tensor order, str formula, float a) -> Tensor",
    lambda grad, *_: layout.empty_pointwise(grad),
)
def apply_mask(grad: Tensor, mask: Tensor, order: Tensor, formula: str, a: float) -> Tensor:
    check_bytes("mask", mask, (grad.numel() + 7) // 8)
    if FORMULAS[formula].backward != formula:
        raise RuntimeError(f"safe_ops: {formula} is not a backward map")
    kernels, dims = kernels_for(grad, mask), read_order(order, grad.dim())
    out = layout.empty_pointwise(grad)
    _map(kernels, formula, a, a, grad, None, 1, out, mask.contiguous(), dims)
    return out


def _lines(x: Tensor, dim: int, order: layout.Order) -> tuple[int, int, int]:
    sizes, place = [x.size(d) for d in order], order.index(dim)
    return math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :])


def _index_shape(x: Tensor, dim: int, k: int) -> list[int]:
    return [k if d == dim else size for d, size in enumerate(x.shape)]


def for_each_line(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """An index that may have lost its repeats, with an entry for each line of x again."""
    return index.long().expand(_index_shape(x, dim, index.size(dim)))


@operator(
    "(Tensor x, int dim, int k) -> Tensor",
    lambda x, dim, k: x.new_empty(_index_shape(x, dim, k), dtype=torch.int64),
)
def argmax(x: Tensor, dim: int, k: int) -> Tensor:
    """The places of the k largest elements along dim, in any order."""
    order = layout.order_of(x)
    outer, size, inner = _lines(x, dim, order)
    if not 0 < k <= size:
        raise IndexError(f"safe_ops: a line of {size} elements has no {k} largest")
    index = x.new_empty(_index_shape(x, dim, k), dtype=torch.int64)
    if x.numel():
        with _writing(index, order) as flat:
            lines = layout.flatten(x, order).view(outer, size, inner)
            kernels_for(x).argmax(lines, flat.view(outer, k, inner))
    return index


def _put(x: Tensor, out: Tensor, index: Tensor, dim: int, value: float, clear: bool) -> None:
    if index.dim() != x.dim() or index.is_floating_point():
        raise RuntimeError(f"safe_ops: index must be integers in {x.dim()} dimensions")
    kernels, order = kernels_for(x, index), layout.order_of(out)
    outer, size, inner = _lines(x, dim, order)
    winners = layout.flatten(for_each_line(index, x, dim), order).view(
        outer, index.size(dim), inner
    )
    with _writing(out, order) as flat:
        if not x.numel():
            return
        if clear:
            flat.zero_()
        elif out is not x:
            kernels.map("copy", 0.0, 0.0, layout.flatten(x, order), None, 1, flat, None)
        kernels.put(flat.view(outer, size, inner), winners, value)


_PUT = "Tensor index, int dim, float value, bool clear"


@operator(f"(Tensor x, {_PUT}) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def put(x: Tensor, *arguments: Any) -> Tensor:
    """``x.scatter(dim, index, value)``, or with clear the same on zeros."""
    out = x.new_empty(x.shape)
    _put(x, out, *arguments)
    return out


@operator(f"(Tensor(a!) x, {_PUT}) -> ()", lambda *_: None)
def put_(x: Tensor, *arguments: Any) -> None:
    if arguments[-1]:  # Clearing x first would lose it, should a later step run out of memory.
        x.data.copy_(_functions[put](x, *arguments))
    else:
        _put(x, x, *arguments)
