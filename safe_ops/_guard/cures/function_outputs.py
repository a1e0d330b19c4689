"""Lets a custom Function's output be written, where stock forbids that because it is a view.

A view of an input is replaced by a copy, so a write that autograd records acts as if out of place.
But stock allows a write that it does not record, as through ``.data``, and shows it under both
names. Backward therefore refuses if either name gets such a write while the other is in use.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from ... import _torch as internals
from ..._autograd.tensors import storage_of, strided_copy
from ..._saved import records, sites
from .. import errors
from .hooked_outputs import Divergence


def _replacements(
    ctx: Any, listed: tuple[Any, ...], inputs: list[tuple[Tensor, int]]
) -> dict[int, Callable[[], Tensor]]:
    """By the identity of each view that can be replaced, how to make its replacement."""
    given = {id(tensor) for tensor, _ in inputs}
    tensors = (t for t in listed if isinstance(t, Tensor))
    views = [t for t in tensors if id(t) in given or internals.base_of(t) is not t]
    if not views:
        return {}
    makers: dict[int, Callable[[], Tensor]] = {}
    sources = {storage_of(tensor): (tensor, holders) for tensor, holders in inputs}
    sharers = Counter(map(storage_of, listed))
    marked = (*(ctx.dirty_tensors or ()), *(ctx.non_differentiable or ()), *vars(ctx).values())
    for view in views:
        storage = storage_of(view)
        if (
            not storage
            or 0 in view.stride()
            or (id(view) not in given and any(view is t for t in marked))
        ):
            continue
        if storage not in sources:
            if sharers[storage] == 1 and not internals.base_of(view).requires_grad:
                makers[id(view)] = view.detach
            continue
        source, holders = sources[storage]
        # A collective that has not finished holds the input, and would miss the copy.
        ours = sum(internals.base_of(t) is source and t is not source for t in views)
        is_busy = internals.holders_of(source) > holders + ours
        is_dirty = any(storage_of(t) == storage for t in ctx.dirty_tensors or ())
        if source.requires_grad and not (
            is_busy or is_dirty or isinstance(source, torch.nn.Parameter)
        ):
            makers[id(view)] = functools.partial(strided_copy, view)
    return makers


def _unrecorded_write(policy: Any, tensor: Tensor) -> Callable[[], bool]:
    """A test of whether the tensor has been written with no change to its history."""
    record = policy.hold(tensor, keeps=False)
    base = WeakIdRef(internals.base_of(tensor))
    made = internals.next_sequence_number()

    def has_happened() -> bool:
        with internals.without_torch_function():
            if record.version_moved():
                alive = base()
                node = None if alive is None else alive.grad_fn
                return alive is not None and (not node or internals.sequence_number(node) < made)
            live = record.live()
            return live is not None and records.differs(record, record.copy(), live)

    return policy.engine.unobserved(has_happened)


def _refusal(site: int) -> errors.InplaceError:
    place = errors.place(sites.site(site))
    return errors.InplaceError(
        f"safe_ops: the Function called at {place} returns a view of its input, and protect() has "
        "put a copy in its place. One of the two has since been modified by an inplace operation "
        "that autograd does not record, as through .data, which the other has missed. Write out "
        "of place, or have the Function return a clone().",
        kind="forbidden_view",
        fault_line=place,
    )


def _keep_in_step(ctx: Any, policy: Any, view: Tensor, copy: Tensor) -> None:
    source = internals.base_of(view)
    tests = [_unrecorded_write(policy, tensor) for tensor in (view, copy)]
    Divergence(
        lambda: any(t() for t in tests), [source, copy], source.grad_fn or ctx, refuse=_refusal
    )


def writable(ctx: Any, policy: Any, outputs: Any, inputs: list[tuple[Tensor, int]]) -> Any:
    """The outputs, with a tensor that may be written in the place of each view.

    inputs has each input tensor, with the number of references that it had before forward.
    """
    listed = outputs if isinstance(outputs, tuple) else (outputs,)
    with internals.without_torch_function():
        makers = _replacements(ctx, listed, inputs)
    if not makers:
        return outputs
    replaced = {key: make() for key, make in makers.items()}  # A subclass keeps its type.
    with internals.without_torch_function():
        for view in {id(value): value for value in listed if id(value) in replaced}.values():
            if storage_of(view) != storage_of(replaced[id(view)]):
                _keep_in_step(ctx, policy, view, replaced[id(view)])
    given = {id(tensor) for tensor, _ in inputs}
    if ctx.to_save:  # Autograd knows a saved output by its identity.
        ctx.to_save = tuple(t if id(t) in given else replaced.get(id(t), t) for t in ctx.to_save)
    if ctx.non_differentiable:
        ctx.non_differentiable = tuple(replaced.get(id(t), t) for t in ctx.non_differentiable)
    for tensor in replaced.values():
        policy.note_cured(tensor, "forbidden_view")
    results = tuple(replaced.get(id(value), value) for value in listed)
    return results if isinstance(outputs, tuple) else results[0]
