"""Keeps stock's error wherever an overwritten tensor could have a reader with no check of its own.

Note [Unchecked readers]

Stock's ReLU saves its output, and so stops every backward in which that has been overwritten. A
mask takes the check away. That is right for ReLU, and for ops that save the tensor in the usual
way, which have checks of their own. It is wrong for code that gets at the tensor in backward by
any other route. We cannot find all such code, so we cure only where there can be none:

1. An op *watches* each tensor that stock would save and it does not. A watch holds no memory.
2. A *reader* appears when a block of saved-tensor hooks starts or ends, when a backward hook is
   registered, and when a custom Function keeps something in its ctx that we cannot see through.
3. Backward raises if a watched tensor was written after a reader appeared.
4. For the op's output, only readers after the op count. For an input, so do those since the input
   was made. For an input with no ``grad_fn``, so do those since the oldest node of the backward.
5. A ctx that we can see through counts only for the tensors that it keeps.
6. Under saved-tensor hooks that are not ours, stock has no check either, and so nothing is raised.
   Under a guard, the guard decides, since it sees what the readers read.

So ``h = relu(x); h += identity`` is cured, and ``h = relu(x); h += checkpoint(f, input=h)`` raises.

reader_hooks.py hears of the readers. csrc/ops/readers.h is the C++ nodes' watch, which is judged
here too.
"""

import enum
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _torch as internals
from .._kernels import native
from . import graph, owners, read_times
from .tensors import storage_of
from .weak import SharedWeakSet, SharedWeakValues


class Reader(enum.IntEnum):
    NONE = 0
    BLOCK = 1
    HOOK = 2
    FUNCTION = 3
    COMPILED = 4


_CAUSES = {
    Reader.BLOCK: "a block of saved-tensor hooks, such as checkpoint or save_on_cpu,",
    Reader.HOOK: "a backward hook",
    Reader.FUNCTION: "a custom Function or a reentrant checkpoint",
    Reader.COMPILED: "compiled code",
}


class Overwrite(NamedTuple):
    """What a watch knows in backward of a tensor that has been overwritten."""

    storage: int
    memory: torch.UntypedStorage | None  # None once it has been freed.
    version: int
    made: int  # The sequence number of the node that made it, or -1.
    later: int  # The first reader after the op, if a write followed that reader.
    earlier: int  # For an input, the last reader on its thread before the op.
    earlier_at: int  # The sequence number of the first node after that reader.


class _Thread(threading.local):
    latest = Reader.NONE, 0


_thread = _Thread()
_unread: "weakref.WeakSet[Watch]" = weakref.WeakSet()  # No reader has appeared since these began.


def note(reader: Reader) -> None:
    """A reader has appeared. It could have any tensor, even one that another thread has made."""
    _thread.latest = reader, internals.next_sequence_number()
    if extension := native.loaded():
        extension.note_reader(reader)
    while True:
        try:
            _unread.pop().meet(reader)
        except KeyError:
            return


class _Kept:
    """A tensor in a ctx. The ctx holds this object, which holds the set of all for its storage."""

    def __init__(self, storage: int, version: int) -> None:
        self.version, self._others = version, _kept.setdefault(storage, SharedWeakSet())
        self._others.add(self)


_kept: SharedWeakValues[SharedWeakSet[_Kept]] = SharedWeakValues()


def note_kept(ctx: Any, tensors: list[Tensor], inputs: tuple[Tensor, ...]) -> None:
    """A ctx keeps these tensors as attributes, and nothing else that could reach a tensor."""
    dirty = set(map(storage_of, ctx.dirty_tensors or ()))  # Their versions have yet to move.
    by_storage = {storage_of(t): t for t in tensors}
    # An alias from .data has a version of its own, so that of the input is the one to note.
    by_storage |= {s: t for t in inputs if (s := storage_of(t)) in by_storage}
    if extension := native.loaded():
        extension.note_kept()
    ctx.safe_ops_kept = [
        _Kept(s, internals.version_of(t) + (s in dirty)) for s, t in by_storage.items()
    ]


class OwnHook(functools.partial):  # type: ignore[type-arg]
    """A hook of ours on a node. It is no reader."""


def hooks_on(register: Callable[[Any], Any]) -> dict[int, Any]:
    """The table of a node's hooks or pre-hooks, given the method that registers one."""
    handle = register(OwnHook(print))
    table = handle.hooks_dict_ref()
    handle.remove()
    return table


def has_users_hook(register: Callable[[Any], Any]) -> bool:
    return any(type(hook) is not OwnHook for hook in hooks_on(register).values())


def _is_running_node_hooked() -> bool:
    """No hook of ours can hear of a node's own hooks, so they are looked for in backward."""
    node = internals.running_node()
    return not node or has_users_hook(node.register_hook) or has_users_hook(node.register_prehook)


def _came_before_the_tensor(overwrite: Overwrite) -> bool:
    made = overwrite.made if overwrite.made >= 0 else graph.oldest_node()
    return internals.HAS_SEQUENCE_NUMBERS and overwrite.earlier_at <= made


def refusal(reader: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: safe_ops keeps stock's check here, because {_CAUSES[Reader(reader)]} came "
        "before the write and may need the old values in backward, where autograd does not check "
        "them. Write out of place (h = h + ..., inplace=False), or run under safe_ops.protect()."
    )


@internals.never_compiled
def judge(unpack: Any, may_be_hooked: bool, *facts: Any) -> None:
    """Raise unless the running node may go on, though a tensor that it watches is overwritten.

    Args:
        unpack: the saved-tensor hook under which the op ran, or None.
        may_be_hooked: False if the running node is known to have no hooks of its own.
        facts: the fields of an ``Overwrite``.
    """
    if owners.is_foreign(unpack):
        return
    overwrite = Overwrite(*facts)
    if may_be_hooked and _is_running_node_hooked():
        raise refusal(Reader.HOOK)
    if any(kept.version != overwrite.version for kept in _kept.get(overwrite.storage) or ()):
        raise refusal(Reader.FUNCTION)
    is_earlier = (
        overwrite.earlier and not overwrite.later and not _came_before_the_tensor(overwrite)
    )
    reader = overwrite.earlier if is_earlier else overwrite.later
    if reader and not (unpack and owners.owner_of(unpack).checks_readers(overwrite)):
        raise refusal(reader)


class Watch:
    """On one tensor that stock would save.

    Args:
        unpack: the saved-tensor hook that stock would save it under, or None.
        is_input: whether it had its values before the op, so that earlier readers count too.
    """

    def __init__(self, tensor: Tensor, unpack: Any, *, is_input: bool) -> None:
        self._unpack, self._read_version = unpack, internals.version_reader(tensor)
        self._version = self._version_at_reader = self._read_version()
        self._later, self._hook_tables = Reader.NONE, list[Any]()
        self._earlier = _thread.latest if is_input else (Reader.NONE, 0)
        self._storage, self._memory = storage_of(tensor), None
        if self._storage:  # The second reference keeps another storage from taking its identity.
            memory = tensor.untyped_storage()
            self._memory = weakref.ref(memory), StorageWeakRef(memory)
            self._read_times = read_times.of(self._storage)
        self._made = internals.next_sequence_number() - 1
        if self._earlier[0]:
            node = internals.base_of(tensor).grad_fn
            self._made = internals.sequence_number(node) if node else -1
        _unread.add(self)

    def meet(self, reader: Reader) -> None:
        self._later, self._version_at_reader = reader, self._read_version()

    def is_overwritten(self) -> bool:
        return self._read_version() != self._version

    def check(self, *_: Any) -> None:
        """Call this in backward."""
        if torch.compiler.is_dynamo_compiling() or not self.is_overwritten():
            return
        # Before torch 2.10, the first reference outlives the storage while there is a second.
        memory = self._memory[0]() if self._memory and not self._memory[1].expired() else None
        version = self._read_version()
        later = Reader.NONE if version == self._version_at_reader else self._later
        facts = self._storage, memory, version, self._made, later, *self._earlier
        judge(self._unpack, self._may_be_hooked(), *facts)

    def check_before(self, node: Any) -> None:
        node.register_prehook(OwnHook(self.check))
        self._hook_tables = [
            weakref.ref(hooks_on(register))
            for register in (node.register_prehook, node.register_hook)
        ]

    def _may_be_hooked(self) -> bool:
        if internals.in_tracing_mode():  # The compiler puts hooks of its own on every node.
            return False
        hooks = [hook for table in self._hook_tables for hook in (table() or {}).values()]
        return not hooks or any(type(hook) is not OwnHook for hook in hooks)


def watch(out: Tensor, tensor: Tensor, *, is_input: bool) -> Tensor:
    """Have the node that has just made out watch a tensor that stock would save. Return out."""
    unpack = internals.active_unpack_hook()
    node = internals.base_of(out).grad_fn if torch.is_grad_enabled() else None
    if node and not (owners.is_foreign(unpack) or tensor.is_inference()):
        Watch(tensor, unpack, is_input=is_input).check_before(node)
    return out
