"""Keeps stock's error wherever an overwritten tensor could have a reader with no check of its own.

Note [Unchecked readers]

Stock's ReLU saves its output, and so stops every backward in which that has been overwritten. A
mask takes the check away. That is right for ReLU, and for ops that save the tensor in the usual
way, which have checks of their own. It is wrong for code that gets at the tensor in backward by
any other route. We cannot find all such code, so we cure only where there can be none.

An op *watches* each tensor that stock would save and it does not. A watch holds no memory. If
that tensor is overwritten, the op's backward raises in these cases:

1. A block of saved-tensor hooks began or ended between the op and a write. For an input, the
   time since that input was made counts too, or for a leaf that since the backward's oldest node.
   While a graph is traced for compiling, a custom Function or a hook counts as such a block.
2. We did not see the backward start.
3. A backward started whose graph has saved that memory under another version counter.
4. A backward started that runs a Python hook or a custom Function, while Python held the memory.

The last two are asked at the start, since a reader may let go of the tensor before the op's turn
comes. Under saved-tensor hooks that are not ours, stock has no check either, and so nothing is
raised. Under a guard, the guard decides, since it sees what the readers read.

So ``h = relu(x); h += identity`` is cured in any model, where h is a local that has gone.
``h = relu(x); h += checkpoint(f, input=h)`` raises, and so does ``h += linear(h.data, weight)``.

csrc/ops/readers.h is the C++ nodes' watch, which is judged here too.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch as internals
from .._kernels import native
from . import graph, owners, read_times
from .graph import OwnHook
from .holders import Holders
from .tensors import storage_of
from .weak import SharedWeakSet

_BLOCK = "a checkpoint, saved-tensor hooks, or a compiled Function or hook came before the write"
_UNSEEN = "this backward did not start from torch.autograd.backward() or grad()"
_ALIAS = "another op has saved an alias of that tensor, as from .data, NumPy or DLPack"
_PYTHON = "your code still holds that tensor, and the backward has a hook or a custom Function"


class Overwrite(NamedTuple):
    """What a watch knows in backward of a tensor that has been overwritten."""

    storage: int
    memory: torch.UntypedStorage | None  # None once it has been freed.
    watched_version: int
    made: int  # The sequence number of the node that made it, or -1.
    has_later_block: bool  # Whether one came between the op and a write.
    earlier_block: int  # For an input, the first node after the last block before the op. Or -1.


class _Thread(threading.local):
    latest_block = -1


_thread = _Thread()
_watches: SharedWeakSet["Watch"] = SharedWeakSet()
_unmet: "weakref.WeakSet[Watch]" = weakref.WeakSet()  # No block has come since these began.
_backwards: set[object] = set()


def latest_block() -> int:
    return _thread.latest_block


def note_block() -> None:
    """One has begun or ended. It could have any tensor, even one that another thread has made."""
    _thread.latest_block = internals.next_sequence_number()
    if extension := native.loaded():
        extension.note_block()
    with contextlib.suppress(KeyError):
        while True:
            _unmet.pop().meet_block()


@internals.never_compiled
def _note_readers(roots: Sequence[Any], overwritten: list[tuple[Any, int, int]]) -> None:
    with internals.without_torch_function():
        holders = Holders(roots, min(made for *_, made in overwritten))
        for storage, version, _ in overwritten:
            memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            is_aliased = holders.has_alias(memory, version)
            if is_aliased or holders.may_python_read(memory):
                notes = read_times.kept_for(storage_of(memory), storage)
                notes.reader = version, _ALIAS if is_aliased else _PYTHON


@contextlib.contextmanager
def backward_from(roots: Sequence[Any]) -> Iterator[None]:
    extension = native.loaded()
    token, overwritten = object(), list[Any](extension.begin_backward() if extension else ())
    try:
        _backwards.add(token)
        overwritten += filter(None, (watch.if_overwritten() for watch in _watches))
        if overwritten and not (internals.in_tracing_mode() or internals.is_transforming()):
            _note_readers(roots, overwritten)
        del overwritten
        yield
    finally:
        _backwards.discard(token)
        if extension:
            extension.end_backward()


def _cause(overwrite: Overwrite) -> str:
    if overwrite.has_later_block:
        return _BLOCK
    if overwrite.earlier_block >= 0:
        made = overwrite.made if overwrite.made >= 0 else graph.oldest_node()
        if overwrite.earlier_block > made or not internals.HAS_SEQUENCE_NUMBERS:
            return _BLOCK
    version, cause = read_times.of(overwrite.storage).reader
    return _UNSEEN if not _backwards else cause if version > overwrite.watched_version else ""


@internals.never_compiled
def judge(unpack: Any, *facts: Any) -> None:
    """Raise unless the running node may go on, though a tensor that it watches is overwritten.

    Args:
        unpack: the saved-tensor hook under which the op ran, or None.
        facts: the fields of an ``Overwrite``.
    """
    overwrite = Overwrite(*facts)
    if owners.is_foreign(unpack) or not (cause := _cause(overwrite)):
        return
    if cause is _ALIAS or not (unpack and owners.owner_of(unpack).checks_readers(overwrite)):
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: safe_ops keeps stock's check here, because {cause}. The old values may "
            "be needed in backward, where autograd does not check them. Write out of place "
            "(h = h + ..., inplace=False), or run under safe_ops.protect()."
        )


class Watch:
    """On one tensor that stock would save.

    Args:
        unpack: the saved-tensor hook that stock would save it under, or None.
        is_input: whether it had its values before the op, so that earlier blocks count too.
    """

    def __init__(self, tensor: Tensor, unpack: Any, *, is_input: bool) -> None:
        self._unpack, self._read_version = unpack, internals.version_reader(tensor)
        self._version = self._read_version()
        self._version_at_block: int | None = None
        self._earlier_block = _thread.latest_block if is_input else -1
        self._storage = storage_of(tensor)
        self._memory = internals.weak_storage(tensor) if self._storage else lambda: None
        self._read_times = read_times.of(self._storage)
        if is_input:
            node = internals.base_of(tensor).grad_fn
            self._made = internals.sequence_number(node) if node else -1
        else:
            self._made = internals.next_sequence_number() - 1
        _watches.add(self)
        _unmet.add(self)

    def meet_block(self) -> None:
        self._version_at_block = self._read_version()

    def is_overwritten(self) -> bool:
        return self._read_version() != self._version

    def if_overwritten(self) -> tuple[torch.UntypedStorage, int, int] | None:
        memory = self._memory() if self.is_overwritten() else None
        return None if memory is None else (memory, self._read_version(), self._made)

    def check(self, *_: Any) -> None:
        """Call this in backward."""
        if torch.compiler.is_dynamo_compiling() or not self.is_overwritten():
            return
        has_later_block = self._version_at_block not in (None, self._read_version())
        facts = self._version, self._made, has_later_block, self._earlier_block
        judge(self._unpack, self._storage, self._memory(), *facts)

    def check_before(self, node: Any) -> None:
        node.register_prehook(OwnHook(self.check))


def watch(out: Tensor, tensor: Tensor, *, is_input: bool) -> Tensor:
    """Have the node that has just made out watch a tensor that stock would save. Return out."""
    unpack = internals.active_unpack_hook()
    node = internals.base_of(out).grad_fn if torch.is_grad_enabled() else None
    if node and not (owners.is_foreign(unpack) or tensor.is_inference()):
        Watch(tensor, unpack, is_input=is_input).check_before(node)
    return out
