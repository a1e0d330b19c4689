"""Puts the patch's kernels on stock's ops, and says which of them are switched on.

The dispatcher cannot take a kernel out while another thread may be calling it. So each is
registered once, stays, and passes its op on while it is off. With the extension the kernels are
those of csrc/ops/patch.cpp, which call Python only while they are on.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd import reader_hooks
from .._build import first_use
from .._kernels import backends, native
from .._ops import node
from .._torch import hooks
from .._torch.probes import Trial
from .overrides import OVERRIDES, Override


class _Thread(threading.local):
    names: frozenset[str] | None = None  # While it recomputes a forward: those of that forward.


_thread = _Thread()
_everywhere: frozenset[str] = frozenset()


def current() -> frozenset[str]:
    """The names that are patched for this thread. A backend's check must meet stock's ops."""
    if _thread.names is not None:
        return _thread.names
    return frozenset() if first_use.is_running() else _everywhere


def is_recomputing() -> bool:
    return _thread.names is not None


@functools.cache
def _overrides(names: frozenset[str]) -> dict[str, Override]:
    # relu6 is hardtanh with fixed bounds, so the wider override serves both.
    chosen = names - {"relu6"} if "hardtanh" in names else names
    return {op: override for name in chosen for op, override in OVERRIDES[name].items()}


def _kernel(op: str, stock: Callable[[], Tensor], *args: Any) -> Tensor:
    override = _overrides(current()).get(op)
    out = override(stock, *args) if override else None
    return stock() if out is None else out


@internals.never_compiled
def _for_extension(name: str, raw_keys: int, *args: Any) -> Tensor:
    op, keys = name.removeprefix("aten::"), torch.DispatchKeySet.from_raw_repr(raw_keys)
    packet, _, overload = op.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return _kernel(op, lambda: internals.redispatch_to_stock(operator, keys, *args), *args)


def _install(op: str) -> int:
    """Return the bit that switches the extension's kernel, or 0 for a kernel in Python."""
    if extension := backends.extension():
        node.connect(extension)
    if loaded := native.loaded():  # fuse() may have put its kernel on this op.
        loaded.connect_patch(_for_extension)
    natively = extension and functools.partial(extension.install_patch, op)
    return hooks.PATCHED_OPS.install(op, functools.partial(_kernel, op), natively) or 0


@functools.cache
def _bits(names: frozenset[str]) -> int:
    return sum(map(_install, _overrides(names)))


def set_on_this_thread(names: frozenset[str] | None) -> None:
    bits = None if names is None else _bits(names)
    _thread.names = names
    if extension := native.loaded():
        extension.patch_this_thread(bits)


@functools.cache
def _probe() -> None:
    names = frozenset({"relu"})
    _bits(names)

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        try:
            set_on_this_thread(names)
            reader_hooks.wrap_unpack_hooks(_as_patched_now, True)
            yield
        finally:
            set_on_this_thread(None)
            reader_hooks.wrap_unpack_hooks(_as_patched_now, False)

    needed = hooks.PATCHED_OPS, hooks.HOOK_BLOCKS, hooks.BACKWARD_CALLS, hooks.LAYER_ATTRIBUTES
    trial = Trial(block, assign=hooks.LAYER_ATTRIBUTES.install)
    with first_use.lock:
        failures = first_use.on_new_thread(lambda: hooks.failing(needed, trial))
    if failures:
        raise hooks.refusal("patch", "; ".join(failures))


def set_everywhere(names: frozenset[str]) -> None:
    global _everywhere
    if names:
        _probe()
    bits, _everywhere = _bits(names), names
    if extension := native.loaded():
        extension.patch_everywhere(bits)
    reader_hooks.wrap_unpack_hooks(_as_patched_now, bool(names))


def _as_patched_now(unpack: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """A checkpoint's unpack hook runs its forward again, and that must save what it first saved."""
    names = current()

    @functools.wraps(unpack)
    def unpack_as_patched(packed: Any) -> Tensor:
        outer = _thread.names
        try:
            set_on_this_thread(names)
            return unpack(packed)
        finally:
            set_on_this_thread(outer)

    return unpack_as_patched
