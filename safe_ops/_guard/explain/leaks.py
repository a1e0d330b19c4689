"""Finds a tensor that leaves a reentrant checkpoint other than as its output, and is trained on.

The first run records no graph, so such a tensor passes back no gradient. That is a fault if it
goes into a result that needs a gradient, and if the second run shows that it would have had one.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._autograd.tensors import tensors_in
from ..._saved import sites
from .. import advice
from ..errors import MISSED, InplaceError, quote
from . import calls, stock_errors

# For each tensor with no history, the results of first runs that it is made of.
_sources = WeakIdKeyDictionary()


@dataclass(eq=False)
class Result:
    made: int
    used: int | None = None

    def error(self, checkpoint: int) -> InplaceError:
        facts = [*quote("Made at", self.made), *quote("Trained on at", self.used or 0)]
        facts += [*quote("The checkpoint was called at", checkpoint), MISSED]
        words = "a tensor has left a reentrant checkpoint with no history, and gets no gradient."
        return stock_errors.build(words, "recomputation", facts, advice.LEAK, self.made)


class Outputs:
    """The results of one run, each known by its call and by how often that has been made."""

    def __init__(self) -> None:
        self._counts = Counter[Any]()
        self._results: dict[Any, Result] = {}
        self.with_history: set[Any] = set()

    def add(self, call: Any, tensor: Tensor, site: int, is_first_run: bool) -> None:
        self._counts[call] += 1
        key = call, self._counts[call]
        if is_first_run:
            self._results[key] = Result(site)
            _sources[tensor] = {self._results[key]}
        elif tensor.requires_grad:
            self.with_history.add(key)

    def first_leak(self, again: "Outputs") -> Result | None:
        used = (item for item in self._results.items() if item[1].used is not None)
        return next((result for key, result in used if key in again.with_history), None)


def follow(call: calls.Call) -> None:
    if not (_sources and torch.is_grad_enabled()) or call.func in (Tensor.detach, torch.detach):
        return
    # A checkpoint's own outputs have been given a history.
    sources = {s for t in call.inputs if not t.requires_grad for s in _sources.get(t, ())}
    for tensor in (*tensors_in(call.result), *call.written) if sources else ():
        if tensor.requires_grad:
            for source in sources:
                source.used = sites.here() if source.used is None else source.used
        elif tensor.is_floating_point():
            _sources[tensor] = sources | _sources.get(tensor, set())
