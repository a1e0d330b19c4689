"""What ``diagnose()`` remembers of backward calls, and of the tensors that outlive one.

It is the process's, since a guard may be made anew for each step.
"""

import collections
import weakref
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._autograd.tensors import tensors_in
from ..._saved import sites
from .. import advice
from .variables import FAR, NEAR, Holder, Variable, holder_of

BACKWARDS = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_MOST_USES, _MOST_FAR_SEARCHES = 256, 16  # In one step.
_TRUSTED_AFTER = 3  # Steps. A graph from before the loop passes its first backward.


class Backward(NamedTuple):
    tick: int  # When it began.
    site: int
    retains_graph: bool
    next_node: int
    callers: frozenset[CodeType]


class Use(NamedTuple):
    """The first read of an old tensor after a backward."""

    node: int  # The sequence number of the tensor that was carried: it, or one that it is made of.
    site: int = -1
    variable: Variable | None = None
    in_the_loop: Variable | None = None
    cure: str = ""  # Set if it is a weight that must not be detached.


# Every thread writes to these, so a loop goes through a copy.
backwards: collections.deque[Backward] = collections.deque(maxlen=8)  # The latest.
uses: dict[int, Use] = {}  # By the sequence number of the tensor's node.
# By the site of a use, how many backward calls have succeeded after it.
_passes = collections.Counter[int]()
_made = WeakIdKeyDictionary()  # When each tensor with a history was made, or its old sources.
_sources = WeakIdKeyDictionary()  # The stored old tensor that each is made of, and its use.
_derivatives = WeakIdKeyDictionary()  # The call of autograd.grad() that each tensor comes from.


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base was written. The op will say so, if it minds.
        return None


def _cure_of_weight(tensor: Tensor, holder: Holder | None) -> str:
    """For one that a parametrization or a hook makes, whose training a detach() would end."""
    if any(tensor is cached for cached in internals.cached_parametrizations()):
        return advice.CACHED_WEIGHT
    if not (holder and isinstance(holder.owner, nn.Module)):
        return ""
    name = str(holder.in_the_loop or holder.variable)
    own, (parameters, buffers) = name.rpartition(".")[2], internals.state_tables(holder.owner)
    if f"{own}_orig" in parameters and f"{own}_mask" in buffers:
        return advice.PRUNED.format(name=name)
    is_rebuilt = f"{own}_orig" in parameters or {f"{own}_g", f"{own}_v"} <= set(parameters)
    return advice.UNHOOKED.format(name=name) if is_rebuilt else ""


def _use_of(tensor: Tensor, number: int) -> Use:
    """If it is made of a tensor that is still stored, it is that one which is carried."""
    site = sites.here()
    # A correct loop, such as a GAN's, must not pay for a long search at every step.
    most = FAR if len(uses) < _MOST_FAR_SEARCHES and _passes[site] < _TRUSTED_AFTER else NEAR
    reference, use = _sources.get(tensor, (lambda: None, None))
    if (source := reference()) is not None:
        holder = holder_of(source, backwards[-1].callers, most)
        if use.cure or (holder and holder.variable.parent):
            return use
    holder = holder_of(tensor, backwards[-1].callers, most)
    variable, in_the_loop = holder[:2] if holder else (None, None)
    use = Use(number, site, variable, in_the_loop, _cure_of_weight(tensor, holder))
    if use.cure or (holder and holder.variable.parent):
        _sources[tensor] = weakref.ref(tensor), use
    return use


def note_inputs(inputs: list[Tensor], now: int) -> int:
    """Call this before an op runs. It gives the time that the op's results count as made at."""
    if not backwards or not torch.is_grad_enabled() or internals.running_backward() >= 0:
        return now
    times, last = [], backwards[-1]
    for tensor in (t for t in inputs if t.requires_grad):
        made = _made.get(tensor)
        node = _node_of(tensor) if made is None or made < last.tick else None
        number = -1 if node is None else internals.sequence_number(node)
        if made is None:  # It is a leaf, a Function's result, or from before the block.
            made = 0 if 0 <= number < last.next_node else now
        if made < last.tick and number >= 0 and number not in uses and len(uses) < _MOST_USES:
            uses[number] = _use_of(tensor, number)
        times.append(made)
    return max(times, default=now)


def note_results(inputs: list[Tensor], results: list[Tensor], made: int, func: Any) -> None:
    if not torch.is_grad_enabled() or func in (Tensor.detach, torch.detach):
        return
    source = derivative_in(inputs)
    stored = next(filter(None, map(_sources.get, inputs)), None) if _sources else None
    for tensor in results:
        if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            _made[tensor] = made
            if stored and made < backwards[-1].tick:
                _sources.setdefault(tensor, stored)
        if source is not None and not isinstance(tensor, torch.nn.Parameter):
            _derivatives[tensor] = source


def note_backward(
    func: Any, options: dict[str, Any], began: int, result: Any, has_failed: bool
) -> None:
    """Stock's functions pass their options on by keyword."""
    if has_failed:
        _passes.clear()
    else:
        _passes.update({use.site for use in uses.copy().values()})
    site, has_graph = sites.here(), bool(options.get("create_graph"))
    callers = frozenset(frame.f_code for frame in frames())
    backwards.append(
        Backward(
            began,
            site,
            bool(options.get("retain_graph")),
            internals.next_sequence_number(),
            callers,
        )
    )
    uses.clear()
    _sources.clear()
    for tensor in tensors_in(result) if func is torch.autograd.grad and not has_graph else ():
        _derivatives[tensor] = backwards[-1]


def derivative_in(tensors: list[Tensor]) -> Backward | None:
    """The call of ``autograd.grad()``, without ``create_graph``, that one of these comes from."""
    return next(filter(None, map(_derivatives.get, tensors)), None) if _derivatives else None


def since(tick: int) -> list[Backward]:
    return [backward for backward in backwards.copy() if backward.tick > tick]
