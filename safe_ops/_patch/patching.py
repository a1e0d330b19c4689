"""``patch()``: overrides of stock's ops in the dispatcher, which catch every spelling."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torch_internals as internals
from .. import functional
from .._kernels import backends
from .._ops import node
from .overrides import OVERRIDES, intercept

_DEFAULT = ("relu", "leaky_relu")
_lock = threading.RLock()
_patched: frozenset[str] = frozenset()
_undo: list[Callable[[], None]] = []


# Dynamo does not see the dispatcher's overrides, so these two modules tell it themselves.
# TorchScript compiles only the last line of each.


def _relu_forward(self: nn.ReLU, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_dynamo_compiling():
            return functional.relu(input, self.inplace)
    return F.relu(input, inplace=self.inplace)


def _leaky_relu_forward(self: nn.LeakyReLU, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102
        if torch.compiler.is_dynamo_compiling():
            return functional.leaky_relu(input, self.negative_slope, self.inplace)
    return F.leaky_relu(input, self.negative_slope, self.inplace)


_FORWARDS: dict[str, tuple[Any, Callable[..., Tensor]]] = {
    "relu": (nn.ReLU, _relu_forward),
    "leaky_relu": (nn.LeakyReLU, _leaky_relu_forward),
}
for _, _forward in _FORWARDS.values():
    _forward.__name__ = "forward"  # Pickling a bound method looks it up by this name.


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
    if name in _FORWARDS:
        module, forward = _FORWARDS[name]
        original = module.forward
        module.forward = forward
        _undo.append(lambda: setattr(module, "forward", original))


def _become(names: frozenset[str]) -> None:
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
            internals.forget_compiled_code()
        _patched = names


class Restore:
    """What ``patch()`` returns: leaving it as a context brings back the earlier state."""

    def __init__(self, names: frozenset[str], earlier: frozenset[str]) -> None:
        self._names, self._earlier = names, earlier

    def __enter__(self) -> None:
        _become(self._names)

    def __exit__(self, *exception: object) -> None:
        _become(self._earlier)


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
        earlier = _patched
        _become(earlier.union(OVERRIDES if "all" in names else names))
        return Restore(_patched, earlier)


def unpatch() -> None:
    """Bring back all of stock's ops. Graphs that were recorded meanwhile stay valid."""
    _become(frozenset())


def is_patched() -> bool:
    """Whether any op is patched."""
    return bool(_patched)


def suspended() -> Restore:
    """A context in which nothing is patched."""
    return Restore(frozenset(), _patched)
