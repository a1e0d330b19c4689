"""What ``diagnose()`` remembers of backward calls, and of the tensors that outlive one.

It is the process's, since a guard may be made anew for each step.
"""

import collections
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._autograd.tensors import tensors_in
from ..._saved import sites
from .. import advice
from . import node_lines
from .variables import Holder, Search, Variable, running_objects

BACKWARDS = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_MOST_USES = 256  # In one step.


class Backward(NamedTuple):
    tick: int  # When it began.
    site: int
    retains_graph: bool
    next_node: int
    callers: frozenset[CodeType]


class _Read(NamedTuple):
    """The first read of an old tensor after a backward. Noting it searches nothing."""

    node: int
    site: int
    tensor: WeakIdRef
    kind: tuple[type, int]  # Of its node, and which output it is.
    is_cached: bool  # By a block of ``parametrize.cached()``.
    readers: list[Any]  # Weak references to the objects whose methods were running.
    sources: tuple["_Read", ...]  # The old tensors that it has been made of since that backward.


class Use(NamedTuple):
    """What such a read comes to, once a fault needs explaining."""

    node: int  # The sequence number of the tensor that was carried: it, or one that it is made of.
    site: int = -1
    variable: Variable | None = None
    in_the_loop: Variable | None = None
    cure: str = ""  # Set if it is a weight that must not be detached.


# Every thread writes to these, so a loop goes through a copy.
backwards: collections.deque[Backward] = collections.deque(maxlen=8)  # The latest.
_reads: dict[int, _Read] = {}  # By the sequence number of the tensor's node.
_made = WeakIdKeyDictionary()  # When each tensor with a history was made, or its old sources.
_sources = WeakIdKeyDictionary()  # The reads of the old tensors that each is made of.
_derivatives = WeakIdKeyDictionary()  # The call of autograd.grad() that each tensor comes from.


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base was written. The op will say so, if it minds.
        return None


def _cure_of_weight(read: _Read, holder: Holder | None) -> str:
    """For one that a parametrization or a hook makes, whose training a detach() would end."""
    if read.is_cached:
        return advice.CACHED_WEIGHT
    if not (holder and isinstance(holder.owner, nn.Module)):
        return ""
    name = str(holder.in_the_loop or holder.variable)
    own, (parameters, buffers) = name.rpartition(".")[2], internals.state_tables(holder.owner)
    if f"{own}_orig" in parameters and f"{own}_mask" in buffers:
        return advice.PRUNED.format(name=name)
    is_rebuilt = f"{own}_orig" in parameters or {f"{own}_g", f"{own}_v"} <= set(parameters)
    return advice.UNHOOKED.format(name=name) if is_rebuilt else ""


def _use_of(read: _Read, search: Search, entries: Sequence[node_lines.Entry]) -> Use:
    def is_successor(other: Tensor) -> bool:
        """By now its variable may hold the tensor that the same line has made in this step."""
        node = _node_of(other)
        return (type(node), other.output_nr) == read.kind and made == node_lines.site_of(
            entries, internals.sequence_number(node)
        )

    tensor, made = read.tensor(), node_lines.site_of(entries, read.node)
    holder = search.holder_of(lambda other: other is tensor, read.readers)
    if holder is None and made >= 0:
        holder = search.holder_of(is_successor, read.readers)
    variable, in_the_loop = holder[:2] if holder else (None, None)
    return Use(read.node, read.site, variable, in_the_loop, _cure_of_weight(read, holder))


def uses(entries: Sequence[node_lines.Entry]) -> dict[int, Use]:
    """By the sequence number of each old tensor's node. This searches the user's variables."""
    found: dict[int, Use] = {}
    search = Search(backwards[-1].callers if backwards else ())
    for number, read in _reads.copy().items():
        # If it is made of a tensor that is still stored, it is that one which is carried.
        sources = filter(None, (found.get(source.node) for source in read.sources))
        stored = (use for use in sources if use.cure or (use.variable and use.variable.parent))
        found[number] = next(stored, None) or _use_of(read, search, entries)
    return found


def _note_read(tensor: Tensor, node: Any, number: int) -> None:
    is_cached = any(tensor is cached for cached in internals.cached_parametrizations())
    facts = WeakIdRef(tensor), (type(node), tensor.output_nr), is_cached, running_objects()
    _reads[number] = read = _Read(number, sites.here(), *facts, _sources.get(tensor, ()))
    _sources[tensor] = (read,)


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
        if made < last.tick and number >= 0 and number not in _reads and len(_reads) < _MOST_USES:
            _note_read(tensor, node, number)
        times.append(made)
    return max(times, default=now)


def note_results(inputs: list[Tensor], results: list[Tensor], made: int, func: Any) -> None:
    if not torch.is_grad_enabled() or func in (Tensor.detach, torch.detach):
        return
    source = derivative_in(inputs)
    stored = tuple(read for t in inputs for read in _sources.get(t, ()))[:8] if _sources else ()
    for tensor in results:
        if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            _made[tensor] = made
            if stored and made < backwards[-1].tick:
                _sources.setdefault(tensor, stored)
        if source is not None and not isinstance(tensor, torch.nn.Parameter):
            _derivatives[tensor] = source


def note_backward(func: Any, options: dict[str, Any], began: int, result: Any) -> None:
    """Stock's functions pass their options on by keyword."""
    site, has_graph = sites.here(), bool(options.get("create_graph"))
    callers = frozenset(frame.f_code for frame in frames())
    retains, next_node = bool(options.get("retain_graph")), internals.next_sequence_number()
    backwards.append(Backward(began, site, retains, next_node, callers))
    _reads.clear()
    _sources.clear()
    for tensor in tensors_in(result) if func is torch.autograd.grad and not has_graph else ():
        _derivatives[tensor] = backwards[-1]


def derivative_in(tensors: list[Tensor]) -> Backward | None:
    """The call of ``autograd.grad()``, without ``create_graph``, that one of these comes from."""
    return next(filter(None, map(_derivatives.get, tensors)), None) if _derivatives else None


def since(tick: int) -> list[Backward]:
    return [backward for backward in backwards.copy() if backward.tick > tick]
