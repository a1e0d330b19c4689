"""What ``diagnose()`` remembers of backward calls, and of the tensors that outlive one.

It is the process's, since a guard may be made anew for each step.
"""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import _torch as internals
from ..._autograd.tensors import tensors_in
from ..._saved import sites
from .variables import Variable, variable_of

BACKWARDS = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_MOST_USES = 256


class Backward(NamedTuple):
    tick: int  # When it began.
    site: int
    retains_graph: bool


class Use(NamedTuple):
    """The first read of an old tensor after a backward."""

    variable: Variable | None
    site: int


backwards: collections.deque[Backward] = collections.deque(maxlen=8)  # The latest.
uses: dict[int, Use] = {}  # By the sequence number of the tensor's node.
_made = WeakIdKeyDictionary()  # When each tensor with a history was made, or its old sources.
_derivatives = WeakIdKeyDictionary()  # The call of autograd.grad() that each tensor comes from.


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base was written. The op will say so, if it minds.
        return None


def note_inputs(inputs: list[Tensor], now: int) -> int:
    """Call this before an op runs. It gives the time that the op's results count as made at."""
    if not backwards or not torch.is_grad_enabled() or internals.running_backward() >= 0:
        return now
    times = []
    for tensor in (t for t in inputs if t.requires_grad):
        times.append(_made.get(tensor, now))
        if times[-1] < backwards[-1].tick and (node := _node_of(tensor)) is not None:
            number = internals.sequence_number(node)
            if number not in uses and len(uses) < _MOST_USES:
                uses[number] = Use(variable_of(tensor), sites.here())
    return max(times, default=now)


def note_results(inputs: list[Tensor], results: list[Tensor], made: int, func: Any) -> None:
    if not torch.is_grad_enabled() or func in (Tensor.detach, torch.detach):
        return
    source = derivative_in(inputs)
    for tensor in results:
        if tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
            _made[tensor] = made
        if source is not None and not isinstance(tensor, torch.nn.Parameter):
            _derivatives[tensor] = source


def note_backward(func: Any, options: dict[str, Any], began: int, result: Any) -> None:
    """Stock's functions pass their options on by keyword."""
    site, has_graph = sites.here(), bool(options.get("create_graph"))
    backwards.append(Backward(began, site, bool(options.get("retain_graph"))))
    uses.clear()
    for tensor in tensors_in(result) if func is torch.autograd.grad and not has_graph else ():
        _derivatives[tensor] = backwards[-1]


def derivative_in(tensors: list[Tensor]) -> Backward | None:
    """The call of ``autograd.grad()``, without ``create_graph``, that one of these comes from."""
    return (
        next((_derivatives[t] for t in tensors if t in _derivatives), None)
        if _derivatives
        else None
    )


def since(tick: int) -> list[Backward]:
    return [backward for backward in backwards if backward.tick > tick]
