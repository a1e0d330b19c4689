"""What a guard keeps for one saved tensor, and how its values are compared and restored."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd.tensors import storage_of


class Culprit(NamedTuple):
    """The first write after a save. Its tick is 0 if none was heard of."""

    site: int = -1
    tick: int = 0
    # Whether an op's schema declared it. Otherwise memory was handed out there.
    is_declared: bool = False


class Record(Protocol):
    """A ``Snapshot``, or the ``Record`` of csrc/saved/record.h, which says more."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    storage: int
    saved_at: int
    requires_grad: bool
    is_parameter: bool
    is_unread: bool
    producer: int
    saved_site: int  # Or -1, where culprit() can name the line of the write instead.

    def live(self) -> Tensor: ...
    def copy(self) -> Tensor | None: ...
    def loss(self) -> str | None: ...
    def culprit(self) -> Culprit: ...
    def version_moved(self) -> bool: ...
    def keep_alive(self) -> None: ...
    def last_write(self) -> int:
        """A tick no earlier than the last move of its version, or 0 if none is known."""

    def was_rebound(self) -> bool:
        """Whether ``.data = ...`` has moved the tensor, and no culprit tells of that."""

    def has_died(self) -> bool:
        """Whether the tensor is known to have gone, as one does that an op made for itself."""

    def count_copy(self, totals: dict[int, tuple[int, int]]) -> None:
        """Add its copy, once, to a count and a size by site, unless the engine's log has it."""

    def for_backward(self) -> Tensor:
        """The live tensor, when that is known to hold the saved values."""


def unexpanded(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if not strides or 0 not in strides:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def _bits(tensor: Tensor) -> Tensor:
    """The tensor as integers, among which NaN equals itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.resolve_neg().view(integer[tensor.element_size()])


def checksum(tensor: Tensor) -> Tensor:
    with internals.outside_dispatch_modes(tensor):
        return _bits(unexpanded(tensor.detach(), tensor.stride())).sum()


def can_compare(values: Tensor) -> bool:
    """FSDP may have freed them, and a CUDA graph's capture forbids reading the answer."""
    if values.is_meta or not values.untyped_storage().nbytes():
        return False
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_view_of_same(a: Tensor, b: Tensor) -> bool:
    if not (storage_of(a) and storage_of(b) and internals.address_of(a) == internals.address_of(b)):
        return False
    places = [(t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()) for t in (a, b)]
    return places[0] == places[1]


def are_identical(copy: Tensor, values: Tensor) -> bool:
    """Whether no difference can be shown, bit for bit."""
    if values.shape != copy.shape or values.dtype != copy.dtype:
        return False
    if not can_compare(values) or _is_view_of_same(copy, values):
        return True
    with internals.outside_dispatch_modes(values):
        return torch.equal(_bits(copy), _bits(values.detach().to(copy.device)))


def differs(record: Record, copy: Tensor | None, values: Tensor | None) -> bool:
    """Whether these are not the values of the record's copy.

    A kernel may ask for a writable pointer only to read, so a copy alone proves nothing.
    """
    if copy is None or record.strides is None:
        return False
    if values is None or values.shape != record.shape:
        return True
    return not are_identical(copy, unexpanded(values, record.strides))


def restored(record: Record, copy: Tensor) -> Tensor:
    """The tensor as it was saved. The copy is copied again, as backward may write to it."""
    with internals.outside_dispatch_modes(copy):
        if record.strides is None:
            return copy.clone()
        if copy.is_conj() or copy.is_neg():
            return copy.clone().expand(record.shape)
        # Compiled backward code insists on the strides that were saved.
        return copy.new_empty_strided(copy.shape, record.strides).copy_(copy).expand(record.shape)
