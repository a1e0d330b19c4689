"""Names a layer and a weight as the user's model does: from the outermost module being called."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._autograd.tensors import storage_of
from .variables import variable_of


class Names(NamedTuple):
    module: str | None = None
    layer: str = ""  # For a message.
    tensor: str | None = None
    shape: tuple[int, ...] | None = None


_paths: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()


def _path(root: nn.Module, layer: nn.Module) -> str | None:
    """Searching a model for each saved tensor would take quadratic time."""
    path = _paths.get(root, {}).get(id(layer))
    if (
        path is None
        or functools.reduce(lambda m, name: getattr(m, name, m), path.split("."), root) is not layer
    ):
        _paths[root] = {id(module): name for name, module in root.named_modules()}
    return _paths[root].get(id(layer))


class Callers:
    """The modules that are running now."""

    def __init__(self) -> None:
        code = internals.module_call_code()
        calls = [frame.f_locals for frame in frames() if frame.f_code is code]
        self.inputs = {storage_of(call["args"][0]) for call in calls if call.get("args")}
        roots = [call["self"] for call in reversed(calls)]
        self._roots = list(map(weakref.ref, roots))
        self._module, self._layer = None, ""
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._model_class = ""
        # A module may call one that is not its child. That takes its caller's name.
        for place, layer in reversed(list(enumerate(roots))):
            owners = [root for root in roots[: max(place, 1)] if _path(root, layer) is not None]
            if owners:
                self._module = _path(owners[0], layer)
                self._model, self._model_class = weakref.ref(owners[0]), type(owners[0]).__name__
                self._layer = f"{self._module} ({type(layer).__name__}) of " if self._module else ""
                if layer is not roots[-1]:
                    self._layer = f"{type(roots[-1]).__name__}, called by {self._layer}"
                break

    def names(self, saved: Tensor | None) -> Names:
        """The user's variable tells two models of one class apart. Only this searches for it."""
        name = None if (model := self._model()) is None else variable_of(model)
        layer = self._layer + (f"{name} ({self._model_class})" if name else self._model_class)
        roots = [root for reference in self._roots if (root := reference()) is not None]
        for root in roots if saved is not None and storage_of(saved) else ():
            for path, tensor in (*root.named_parameters(), *root.named_buffers()):
                if _lies_in(saved, tensor):
                    return Names(self._module, layer, path, tuple(tensor.shape))
        return Names(self._module, layer)


def _lies_in(saved: Any, tensor: Tensor) -> bool:
    if storage_of(tensor) != storage_of(saved):
        return False
    # Several weights may lie in one flat buffer.
    return 0 <= saved.storage_offset() - tensor.storage_offset() < tensor.numel()
