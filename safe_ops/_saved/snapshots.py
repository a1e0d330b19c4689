"""The record of a saved tensor whose writes could go unheard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from .. import _torch as internals
from .._autograd import graph
from .._autograd.tensors import storage_of
from . import sites
from .records import Culprit, unexpanded

# With no tracker of writes, the producer is read from grad_fn, which is safe only so often between
# one backward and the next: see running_node().
_nodes_seen = 0


class Snapshot:
    """A copy made at save time, for a tensor whose writes could go unheard."""

    def __init__(self, tensor: Tensor, tick: int, write_tracker: Any = None) -> None:
        """``write_tracker`` is a record of the native engine that only learns who writes."""
        global _nodes_seen
        base: Any = internals.base_of(tensor)
        self.write_tracker = write_tracker
        self.storage = storage_of(tensor)
        self.shape = () if tensor.is_nested else tuple(tensor.shape)
        self.strides = tensor.stride() if self.storage else None
        self.requires_grad = tensor.requires_grad
        self.is_parameter = base.is_leaf and (
            base.requires_grad or isinstance(base, torch.nn.Parameter)
        )
        self.is_unread = False  # Only its node can tell: see exemptions.py.
        self.producer = self.write_tracker.producer if self.write_tracker else -1
        if not self.write_tracker and not base.is_leaf and _nodes_seen < graph.MOST_SHOWN:
            _nodes_seen += 1
            self.producer = internals.sequence_number(base.grad_fn)
        self.saved_at, self.saved_site = tick, sites.here()
        self.heard = Culprit()  # With no tracker, others fill this in.
        self.fellows: Any = None  # It keeps the engine's set of those on its storage alive.
        self.base = WeakIdRef(base)
        self.version = internals.version_of(tensor)
        self._dated = self.version, 0
        with internals.outside_dispatch_modes(tensor):
            self._alias = tensor.detach()
            self._copy = unexpanded(self._alias, self.strides).clone()
        self._is_counted = False

    def live(self) -> Tensor:
        """If the tensor has moved and its old memory was freed, the copy stands in."""
        if self.storage and not self._alias.untyped_storage().nbytes() and self.was_rebound():
            return self._copy.expand(self.shape)
        return self._alias

    for_backward = live

    def copy(self) -> Tensor:
        global _nodes_seen
        _nodes_seen = 0  # A backward has come.
        return self._copy

    def count_copy(self, totals: dict[int, tuple[int, int]]) -> None:
        if not self._is_counted:
            count, size = totals.get(self.saved_site, (0, 0))
            totals[self.saved_site] = count + 1, size + (self._copy.nbytes if self.storage else 0)
            self._is_counted = True

    def has_died(self) -> bool:
        return self.base() is None

    def loss(self) -> None:
        """Its copy is never lost."""

    def culprit(self) -> Culprit:
        return self.write_tracker.culprit() if self.write_tracker else self.heard

    def date(self, now: Callable[[], int]) -> None:
        """With no tracker, a write is dated when it is noticed."""
        if (version := internals.version_of(self._alias)) != self._dated[0]:
            self._dated = version, now()
            self.heard = self.heard if self.heard.tick else Culprit(tick=self._dated[1])

    def last_write(self) -> int:
        if self.write_tracker:
            return self.write_tracker.last_write()
        return self._dated[1] if internals.version_of(self._alias) == self._dated[0] else 0

    def version_moved(self) -> bool:
        return internals.version_of(self._alias) != self.version

    def keep_alive(self) -> None:
        """The alias that it holds keeps the memory alive already."""

    def was_rebound(self) -> bool:
        """Whether ``.data = ...`` has moved the tensor, or the one that it views."""
        base = self.base()
        return base is not None and storage_of(base) != self.storage
