"""``patch()``: overrides of stock's ops in the dispatcher, which catch every spelling."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: F401  TorchScript looks it up here.

from .. import _torch_internals as internals
from .. import modules
from .._kernels import backends
from .._ops import node
from .._ops.forwards import Forward, set_wrapped
from .overrides import OVERRIDES, intercept

ALL = frozenset(OVERRIDES)
_DEFAULT = ("relu", "leaky_relu")
_lock = threading.RLock()
_patched: frozenset[str] = frozenset()
_undo: list[Callable[[], None]] = []
_open: list["_Context"] = []
_MODULES: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}


def _when_compiled(cls: type[nn.Module], stock: Forward) -> Forward:
    """Dynamo does not see the dispatcher's overrides, so these modules tell it themselves."""
    safe = getattr(modules, f"Safe{cls.__name__}").forward

    def forward(self: nn.Module, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return safe(self, input)
        return stock(self, input)

    return forward


def _install(name: str, extension: Any) -> None:
    """Override one name's ops, and note how to undo each step."""
    kernels = OVERRIDES[name]
    for op in kernels:
        internals.forget_dispatch(op)
        _undo.append(lambda op=op: internals.forget_dispatch(op))  # type: ignore[misc]
    if extension and name in _DEFAULT:
        node.connect(extension)
        extension.set_patched(name, True, intercept)
        _undo.append(lambda: extension.set_patched(name, False, intercept))
    else:
        library = torch.library.Library("aten", "IMPL")
        _undo.append(lambda: internals.destroy_library(library))
        for op, kernel in kernels.items():
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(op, kernel, key, with_keyset=True)
    if name in _MODULES:
        set_wrapped(_MODULES[name], _when_compiled, True)
        _undo.append(lambda: set_wrapped(_MODULES[name], _when_compiled, False))


def _become(names: frozenset[str], *, recompiles: bool = True) -> None:
    global _patched
    with _lock:
        if names == _patched:
            return
        extension = backends.extension() if names else None
        while _undo:
            _undo.pop()()
        _patched = frozenset()
        try:
            # relu6 is hardtanh with fixed bounds, so the wider override serves both.
            for name in sorted(names - {"relu6"} if "hardtanh" in names else names):
                _install(name, extension)
        except BaseException:
            while _undo:
                _undo.pop()()
            raise
        finally:
            if recompiles:
                internals.forget_compiled_code()
        _patched = names


@dataclass(eq=False)
class _Context:
    owner: "Restore"
    added: frozenset[str]
    earlier: frozenset[str]


class Restore:
    """What ``patch()`` returns: leaving it as a context brings back the earlier state."""

    def __init__(self, added: frozenset[str], earlier: frozenset[str]) -> None:
        self._added, self._earlier = added, earlier
        self._is_fresh = True

    def __enter__(self) -> None:
        with _lock:  # patch() has applied it already, unless it is being used again.
            _open.append(_Context(self, self._added, self._earlier if self._is_fresh else _patched))
            self._is_fresh = False
            _become(_patched | self._added)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            place = max((i for i, c in enumerate(_open) if c.owner is self), default=len(_open))
            names = _open.pop(place).earlier if place < len(_open) else self._earlier
            # Contexts on other threads, or in generators, need not end in order.
            for later in _open[place:]:
                later.earlier, names = names, names | later.added
            _become(names)


def patch(*, ops: str | Iterable[str] = _DEFAULT) -> Restore:
    """Make stock's ops save a bitmask, in every spelling and on every thread.

    Args:
        ops: the names to patch besides those already patched, or ``"all"``.

    It applies at once. Used as a context manager, it restores the earlier state on exit.

    >>> with patch():
    ...     y = torch.relu(torch.ones(2, requires_grad=True))
    >>> y.add_(1).sum().backward()
    """
    names = [ops] if isinstance(ops, str) else list(ops)
    if unknown := [name for name in names if name != "all" and name not in OVERRIDES]:
        raise ValueError(
            f"patch: ops holds {unknown[0]!r}, which cannot be patched. "
            f'Use "all", or any of {", ".join(OVERRIDES)}.'
        )
    with _lock:
        earlier, added = _patched, ALL if "all" in names else frozenset(names)
        _become(earlier | added)
        return Restore(added, earlier)


def unpatch() -> None:
    """Bring back all of stock's ops. Graphs that were recorded meanwhile stay valid."""
    _become(frozenset())


def is_patched() -> bool:
    """Whether any op is patched."""
    return bool(_patched)


@contextlib.contextmanager
def exactly(names: Iterable[str]) -> Iterator[None]:
    """Patch just these for a while. Compiled code is kept, so none may run meanwhile."""
    with _lock:
        earlier = _patched
        try:
            _become(frozenset(names), recompiles=False)
            yield
        finally:
            _become(earlier, recompiles=False)
