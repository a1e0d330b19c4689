"""Copy-on-write copies, which cost nothing until somebody asks to write the original.

torch then moves the writer to new memory. A pointer that was taken before would be left
behind, so a storage is shared only while nothing else is seen to hold it.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals

# Below this a plain copy is quicker, and has none of these conditions.
FEWEST_BYTES = 64 << 10
_copies: Counter[int] = Counter()  # Of each storage.


def _may_share(tensor: Tensor, base: Tensor) -> bool:
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    # A write copies the whole storage, so that must not be much more than the tensor.
    if size % 8 or not 0 < size <= 4 * tensor.nbytes or not storage.resizable():
        return False
    if tensor.is_conj() or tensor.is_neg() or tensor.is_inference():
        return False
    if tensor.is_cuda:
        # CUDA's optimizers write without asking, and a captured graph keeps its pointers.
        if base.is_leaf or torch.cuda.is_current_stream_capturing():
            return False
    elif not tensor.is_cpu or storage.is_shared():
        return False
    if internals.is_copy_on_write(tensor):  # Nobody has asked for a pointer since it was shared.
        return True
    # DLPack holds the tensor that it exports, which must need no gradient. One that nothing
    # else holds has Python's object, and then either its view or the op and the hook.
    is_exported = not base.requires_grad and internals.holders_of(base) > 2 + (tensor is base)
    return not is_exported and internals.tensors_on(storage) <= 1 + (tensor is not base)


def stop_sharing(subject: Tensor | torch.UntypedStorage) -> None:
    """Give a storage its own memory. Once the copy has gone, that is the memory that it had."""
    if isinstance(subject, torch.UntypedStorage):
        subject.data_ptr()
    elif type(subject) in (Tensor, torch.nn.Parameter) and internals.is_copy_on_write(subject):
        subject.untyped_storage().data_ptr()


@functools.cache
def _guard_resizes() -> None:
    """From torch 2.13, a storage that is resized while it is shared fails on every later write."""

    def guarded(resize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(resize)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(RuntimeError):  # It may have no memory of its own.
                stop_sharing(self)
            return resize(self, *args, **kwargs)

        return internals.never_compiled(method)

    for cls, name in (
        (Tensor, "resize_"),
        (Tensor, "resize_as_"),
        (torch.UntypedStorage, "resize_"),
    ):
        setattr(cls, name, guarded(getattr(cls, name)))


def lazy_copy(tensor: Tensor, base: Tensor) -> Tensor | None:
    """A copy of a strided tensor that shares its memory, if that is safe and worth it."""
    if tensor.nbytes < FEWEST_BYTES or not _may_share(tensor, base):
        return None
    _guard_resizes()
    try:
        copy = internals.copy_on_write(tensor.detach())
    except RuntimeError:  # Pinned memory, or another allocator's.
        return None
    _copies[internals.storage_id(tensor)] += 1
    return copy


def release(original: Tensor) -> None:
    """A copy has gone. After the last, the storage is made ordinary again, at no cost."""
    key = internals.storage_id(original)
    _copies[key] -= 1
    if _copies[key] <= 0:
        del _copies[key]
        stop_sharing(original)


def checksum(tensor: Tensor) -> Tensor:
    """Of the whole storage. It shows a write through a pointer that was taken earlier."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.as_strided((count,), (1,), 0).view(torch.int64).sum()
