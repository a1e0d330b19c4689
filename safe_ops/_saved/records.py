"""What a guard keeps for one saved tensor: a watch on its storage, or else a copy."""

import enum
import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._kernels import backends
from . import sites

# The node that hides an in-place op on a view.
VIEW_ADAPTER = "CopySlices"
_ticks = itertools.count(1)


@functools.cache
def _started(extension: Any) -> Any:
    if not hasattr(extension, "start_barrier"):
        return None
    extension.start_barrier(sites.locate_writer, sites.CHECKPOINT)
    return extension


def barrier() -> Any:
    """The extension, if there is one and this torch lets it watch a storage."""
    return _started(backends.extension())


def now() -> int:
    """A clock that orders saves and copies."""
    extension = barrier()
    return extension.now() if extension else next(_ticks)


class State(enum.IntEnum):
    """As in csrc/guard/barrier.h."""

    WATCHED = 0
    COPIED = 1
    UNWATCHED = 2
    UNEXPLAINED = 3
    CAPTURED = 4


class Facts(NamedTuple):
    """What was true of the tensor when it was saved."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    is_parameter: bool
    requires_grad: bool
    producer: int  # The sequence number of its grad_fn, or -1.
    next_node: int  # That of the first node made after the save.
    storage: int


def storage_of(value: object) -> int:
    """The identity of a strided tensor's storage, or 0 for anything without its own."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return 0
    if value.is_quantized or internals.is_wrapper(value) or internals.has_python_dispatch(value):
        return 0
    return internals.storage_id(value)


def _unexpanded(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if not strides or 0 not in strides:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


class Snapshot:
    """A copy made at save time, for a tensor that the barrier cannot watch.

    It answers as the extension's ``Saved`` does.
    """

    def __init__(self, tensor: Tensor) -> None:
        base, storage = internals.base_of(tensor), storage_of(tensor)
        strides = tensor.stride() if storage else None
        self._facts = Facts(
            () if tensor.is_nested else tuple(tensor.shape),
            strides,
            base.is_leaf and (base.requires_grad or isinstance(base, torch.nn.Parameter)),
            tensor.requires_grad,
            -1 if base.grad_fn is None else internals.sequence_number(base.grad_fn),
            internals.next_sequence_number(),
            storage,
        )
        self._alias = tensor.detach()
        self._version = internals.version_of(tensor)
        self._copy = _unexpanded(self._alias, strides).clone()
        self.saved_at, self.saved_site, self.site = now(), sites.here(), -1
        self.copied_at = math.inf  # When it was overwritten, as far as anyone has seen.
        self.nbytes = self._copy.nbytes if storage else 0

    def facts(self) -> Facts:
        return self._facts

    def state(self) -> int:
        return State.COPIED

    def live(self) -> Tensor:
        return self._alias

    def copy(self) -> Tensor:
        return self._copy

    def version_moved(self) -> bool:
        return internals.version_of(self._alias) != self._version


def _bits(tensor: Tensor) -> Tensor:
    """The tensor as integers, among which NaN equals itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.resolve_neg().view(integer[tensor.element_size()])


def are_identical(copy: Tensor, values: Tensor) -> bool:
    """Whether no difference can be shown, bit for bit."""
    if values.shape != copy.shape or values.dtype != copy.dtype:
        return False
    if copy.is_meta or not values.untyped_storage().nbytes():  # FSDP may have freed it.
        return True
    if copy.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # A capture forbids reading the answer.
    return torch.equal(_bits(copy), _bits(values.detach().to(copy.device)))


class Record:
    """A ``Saved`` or a ``Snapshot``, and what follows from it."""

    def __init__(self, held: Any) -> None:
        self.held, self.facts = held, Facts(*held.facts())

    @property
    def state(self) -> State:
        return State(self.held.state())

    def is_lost(self) -> bool:
        """Whether a write may have happened with no copy made before it."""
        state = self.state
        if state in (State.WATCHED, State.UNWATCHED):
            return self.held.version_unexplained()
        if state is State.CAPTURED:
            return self.held.version_moved() or not self.is_running_statistic()
        return state is State.UNEXPLAINED

    def original(self) -> Tensor:
        """The tensor as it was saved. A copy is copied again, as backward may write to it."""
        if self.state is not State.COPIED:
            return self.held.live()
        copy, strides = self.held.copy(), self.facts.strides
        if strides is None or copy.is_conj() or copy.is_neg():
            return copy.clone() if strides is None else copy.clone().expand(self.facts.shape)
        # Compiled backward code insists on the strides that were saved.
        return copy.new_empty_strided(copy.shape, strides).copy_(copy).expand(self.facts.shape)

    def differs_from(self, values: Tensor | None) -> bool:
        """Whether a copy was made and these are not its values.

        A kernel may ask for a writable pointer only to read, so a copy alone proves nothing.
        """
        if self.state is not State.COPIED or self.facts.strides is None:
            return False
        if values is None or values.shape != self.facts.shape:
            return True
        return not are_identical(self.held.copy(), _unexpanded(values, self.facts.strides))

    def is_overwritten(self) -> bool:
        return self.held.version_moved() or self.differs_from(self.held.live())

    def is_filled_by_its_op(self) -> bool:
        """Whether this is RReLU's noise, which is saved blank and then written."""
        node = internals.running_node()
        if node is None or self.facts.requires_grad:
            return False
        if not node.name().endswith(VIEW_ADAPTER):
            return "Rrelu" in node.name()
        site = self.held.saved_site if isinstance(self.held, Snapshot) else self.held.site
        return sites.site(site).calls_rrelu and not self.held.version_moved()

    def is_running_statistic(self) -> bool:
        """Whether a training batch norm saved this. It updates them, and never reads them back."""
        node, facts = internals.running_node(), self.facts
        if node is None or "BatchNorm" not in (name := node.name()):
            return False
        training = internals.saved_training_flag(node, "WithUpdate" in name)
        return (
            training and len(facts.shape) == 1 and not (facts.requires_grad or facts.is_parameter)
        )


def hold(tensor: Tensor, ledger: Any, keep_alive: bool) -> Any:
    """A ``Saved`` if the barrier can watch this tensor, or else a ``Snapshot``."""
    watched = ledger and barrier().watch(tensor, ledger, keep_alive)
    return watched or Snapshot(tensor)
