"""Who holds an overwritten tensor's memory as a backward starts: rules 3 and 4 of readers.py."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from . import graph, slots
from .functions import is_ours
from .tensors import storage_of


def _saved_by(nodes: Iterator[Any]) -> Iterator[Tensor]:
    for node in filter(None, map(internals.inner_node, nodes)):
        for name in internals.slot_names(node.__class__):
            for slot in slots.of(node, name):
                tensor = getattr(slot.data, "tensor", slot.data)  # As recompute() keeps it.
                if storage_of(tensor):
                    yield tensor


def _references(tensors: dict[int, Tensor]) -> int:
    return max(map(sys.getrefcount, tensors.values()), default=0)


@functools.cache
def _references_from_graph() -> int:
    """What _references() gives for a tensor that only C++ holds."""
    with torch.enable_grad(), torch.inference_mode(False):
        view = torch.ones(2, device="cpu", requires_grad=True)[:1]
    return _references({0: internals.base_of(view)})


class Holders:
    """The graph of one backward, which is searched only when a question needs that."""

    def __init__(self, roots: Sequence[Any], first: int) -> None:
        """No node before the one numbered first can have saved a tensor that is asked about."""
        self._roots, self._seen = roots, set[Any]()
        self._is_own: bool | None = None
        self._saved: dict[int, dict[int, Tensor]] = {}  # By storage, and then by identity.
        for tensor in _saved_by(graph.walk(graph.nodes_of(roots), self._seen, first)):
            for each in (tensor, internals.base_of(tensor)):
                self._saved.setdefault(storage_of(each), {})[id(each)] = each
        # The storages that NumPy or DLPack could have made, with their addresses.
        firsts = ((key, next(iter(tensors.values()))) for key, tensors in self._saved.items())
        self._borrowed = [
            (k, internals.address_of(t)) for k, t in firsts if not t.untyped_storage().resizable()
        ]

    def _runs_python(self) -> bool:
        if self._is_own is None:
            functions, tables, is_whole = graph.python_code_under(self._roots)
            hooks = (type(hook) is graph.OwnHook for table in tables for hook in table.values())
            self._is_own = is_whole and all(map(is_ours, functions)) and all(hooks)
        return not self._is_own

    def has_alias(self, memory: Tensor, version: int) -> bool:
        """Whether a node has saved it through a tensor that has another version counter."""
        own, start = storage_of(memory), internals.address_of(memory)
        if any(internals.version_of(t) != version for t in self._saved.get(own, {}).values()):
            return True
        return any(key != own and 0 <= at - start < memory.nbytes for key, at in self._borrowed)

    def may_python_read(self, memory: Tensor) -> bool:
        saved = self._saved.get(storage_of(memory), {})
        others = internals.tensors_on(memory.untyped_storage()) - len(saved) - 1
        if others > 0 and len(self._seen) >= graph.MOST_NODES:  # Any of them could be an alias.
            return True
        return (others > 0 or _references(saved) > _references_from_graph()) and self._runs_python()
