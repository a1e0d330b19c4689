"""What each storage holds while ``recompute()`` records, and the recipe that made it.

It is the twin of csrc/saved/contents.h, for where no storage can report a pointer. A dispatch mode
hears the ops. Each new storage is made copy-on-write, which it stops being when anything asks to
write it.
"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.tensors import storage_of
from ..._autograd.weak import SharedWeakSet
from ..._kernels import layout
from .. import sharing
from ..cheap_ops import LIMITS, replay_of
from . import settings
from .writes import written_by


class Region(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Region":
        return Region(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def view(self, memory: Tensor) -> Tensor:
        """This part of a storage, which is given as a tensor of its bytes."""
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


def bytes_of(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)


@dataclass(frozen=True)
class Operand:
    contents: "Contents"
    region: Region


class Call(NamedTuple):
    op: Any
    args: list[Any]  # With an Operand in the place of each tensor.
    kwargs: dict[str, Any]
    operands: list[Operand]


class Recipe(NamedTuple):
    call: Call
    result: Region
    moved: int
    stream: Any
    settings: tuple[Any, ...]


def _alive(reference: Any) -> Any:
    """Before torch 2.10, a dead storage keeps its Python object while C++ refers to it weakly."""
    storage = reference and reference()
    return storage if storage is not None and internals.tensors_on(storage) >= 0 else None


class Held:
    """A copy-on-write copy of a storage, or a plain copy of a small one."""

    def __init__(self, memory: Tensor, key: int = 0, original: Any = None) -> None:
        self.memory, self.key, self._original = memory, key, original

    def __del__(self) -> None:
        if self.key:
            del self.memory
            sharing.release(self.key, _alive(self._original))


class Contents:
    def __init__(self, size: int, storage: Any = None, held: Held | None = None) -> None:
        self.bytes, self._storage, self._pinned = size, storage, held
        self.held: Any = weakref.ref(held) if held else lambda: None
        self.is_kept = self.is_planned = False
        self.depth = 0
        self.recipe: Recipe | None = None
        self.rebuilt: Tensor | None = None
        self.savers: SharedWeakSet[Any] = SharedWeakSet()

    def memory(self) -> Tensor | None:
        """None once the storage has died, or holds something else."""
        storage = _alive(self._storage)
        if storage is None or storage.nbytes() != self.bytes:
            return None
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return memory if internals.is_copy_on_write(memory) else None

    def end(self) -> None:
        storage, self._storage = _alive(self._storage), None
        if storage is not None and self.held() is None:
            sharing.stop_sharing(storage)

    def hold(self) -> Held:
        if (held := self.held()) is None:
            memory: Any = self.memory()
            held = Held(sharing.share(memory), storage_of(memory), self._storage)  # type: ignore[arg-type]
            self.held = weakref.ref(held)
        return held


def stream_of(tensor: Tensor) -> Any:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def _is_ordinary(tensor: Tensor) -> bool:
    if not storage_of(tensor) or not (tensor.is_cpu or tensor.is_cuda) or not tensor.numel():
        return False
    size = tensor.untyped_storage().nbytes()
    return not (
        tensor.is_conj()
        or tensor.is_neg()
        or tensor.is_inference()
        or size % tensor.itemsize
        or not size
    )


class RecordingMode(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, Contents] = {}

    def find(self, tensor: Tensor) -> Contents | None:
        contents = self._known.get(storage_of(tensor))
        return (
            contents
            if contents and _is_ordinary(tensor) and internals.is_copy_on_write(tensor)
            else None
        )

    def forget_all(self) -> None:
        while self._known:
            self._known.popitem()[1].end()

    def _mark(self, tensor: Tensor) -> Contents | None:
        if not _is_ordinary(tensor) or sharing.copy_on_write(tensor) is None:
            return None
        key, storage, known = storage_of(tensor), tensor.untyped_storage(), self._known
        known[key] = Contents(
            storage.nbytes(), weakref.ref(storage, lambda _: known.pop(key, None))
        )
        return known[key]

    def _operand(self, value: Any, largest: int, operands: list[Any]) -> Any:
        if isinstance(value, list | tuple):
            return [self._operand(item, largest, operands) for item in value]
        if not isinstance(value, Tensor):
            return value
        contents = self.find(value)
        # What was not made here may be written unseen, so it is copied if that is cheap.
        if (
            not contents
            and _is_ordinary(value)
            and value.untyped_storage().nbytes() * (LIMITS.small // 4) <= largest
        ):
            held = Held(bytes_of(value).clone())
            contents = Contents(len(held.memory), held=held)
        operands.append(contents and Operand(contents, Region.of(value)))
        return operands[-1]

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        given, operands = list(args), list[Any]()
        has_statistics = op.name().endswith(("_batch_norm", "::fused_norm"))
        if has_statistics and given[5]:  # Never update them twice.
            if given[1] is None and given[3] is not None and given[3].dtype != given[0].dtype:
                return None  # They alone make it work in the wider type.
            given[3:5] = None, None
        largest = max((value.nbytes for value in args if storage_of(value)), default=0)
        given = self._operand(given, largest, operands)
        options = {name: self._operand(value, largest, operands) for name, value in kwargs.items()}
        return Call(op, given, options, operands) if operands and all(operands) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = [tensor for tensor in written_by(func, args, kwargs) if storage_of(tensor)]
        space = func.namespace if hasattr(func, "tags") else ""
        # Our own operators run inside a Function, where gradients are off. Another library's
        # may go on writing its result, through a pointer that it has kept.
        records = (torch.is_grad_enabled() or space == "safe_ops") and space in ("aten", "safe_ops")
        records = records and internals.running_backward() < 0 and not internals.in_tracing_mode()
        op = replay_of(func.name()) if records else None
        with internals.outside_dispatch_modes():
            call = self._call(op, args, kwargs) if op else None
            results = [tensor for tensor in written if self.find(tensor)]
            for tensor in written:
                if ended := self._known.pop(storage_of(tensor), None):
                    ended.end()
                sharing.stop_sharing(tensor)  # CUDA's multi-tensor kernels do not ask.
        with internals.inner_version_bumps(func) if written else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if not records or func.overloadpacket.__name__ in sharing.NEVER_SHARED:
            return result
        listed = result if isinstance(result, list | tuple) else [result]
        with internals.outside_dispatch_modes():
            results += [t for t in listed if _is_fresh(t) and not any(t is a for a in args)]
            made = args[0] if written and written[0] is args[0] else next(iter(listed), None)
            for tensor in results:
                contents = self._mark(tensor)
                if contents and call and tensor is made:
                    _give_recipe(contents, tensor, call)
        return result


def _is_fresh(value: Any) -> bool:
    if not storage_of(value):
        return False
    storage = value.untyped_storage()
    return storage.resizable() and internals.tensors_on(storage) == 1


def _give_recipe(contents: Contents, out: Tensor, call: Call) -> None:
    depth = 1 + max(operand.contents.depth for operand in call.operands)
    if depth <= LIMITS.most_depth and out.nbytes == contents.bytes and layout.is_dense(out):
        moved = out.nbytes + sum(
            min(o.contents.bytes, o.region.shape.numel() * o.region.dtype.itemsize)
            for o in call.operands
        )
        contents.depth, contents.recipe = (
            depth,
            Recipe(call, Region.of(out), moved, stream_of(out), settings.current()),
        )
