"""Lets a model run on copies of its state, so that a trial leaves it as it was."""

import collections
import contextlib
import copy
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._autograd.tensors import tensors_in

# How many objects deep a tensor still counts as state. A key cache keeps its tensors two deep.
_MOST_OBJECTS = 2


class Copier:
    """Copies the tensors in a value and whatever holds them. Modules and parameters are shared."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # What was one object stays one.

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # It may hold itself.
            self._copies[id(value)] = value, self._copy(value, depth)
        return self._copies[id(value)][1]

    def _copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module | nn.Parameter):
            return value
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, Tensor):  # It has no tie to the caller's graph, and may be written.
            return value.detach().requires_grad_(value.requires_grad).clone()
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return getattr(value, "_make", tuple)(self.copy(item, depth) for item in value)
        if isinstance(value, dict | list | collections.deque | set):
            twin = copy.copy(value)
            if not isinstance(twin, set):
                for key, item in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
                    twin[key] = self.copy(item, depth)
            return twin
        if depth < _MOST_OBJECTS and _holds_tensors([value], _MOST_OBJECTS - depth, set()):
            with contextlib.suppress(TypeError, copy.Error):  # It refuses to be copied.
                if (twin := copy.copy(value)) is not value:
                    vars(twin).update({k: self.copy(v, depth + 1) for k, v in vars(value).items()})
                    return twin
        return value


def _holds_tensors(values: Iterable[Any], objects: int, seen: set[int]) -> bool:
    for value in values:
        if id(value) in seen or isinstance(value, nn.Module | nn.Parameter | type):
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | collections.deque):
            items = value.values() if isinstance(value, dict) else value
            if _holds_tensors(list(items), objects, seen):
                return True
        elif isinstance(value, Tensor) or (
            objects
            and _holds_tensors(list(getattr(value, "__dict__", {}).values()), objects - 1, seen)
        ):
            return True
    return False


def _restore(attributes: dict[str, Any], original: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(original)


@contextlib.contextmanager
def sandboxed(model: nn.Module, devices: list[torch.device]) -> Iterator[None]:
    """Let a forward update copies of the buffers, the attributes and the random state."""
    others = [device for device in devices if device.type not in ("cpu", "meta")]
    kind, copier = next((device.type for device in others), "cuda"), Copier()
    with contextlib.ExitStack() as undo:
        torch.clear_autocast_cache()  # Or one trial would use the casts of another.
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(torch.random.fork_rng([d.index for d in others], device_type=kind))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        for layer in list(model.modules()):
            attributes = vars(layer)
            undo.callback(_restore, attributes, dict(attributes))
            attributes.update({name: copier.copy(value) for name, value in attributes.items()})
            if isinstance(layer, torch.jit.ScriptModule):  # Its buffers are not in its __dict__.
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    undo.callback(setattr, layer, name, buffer)
                    setattr(layer, name, buffer.clone())
            if getattr(layer, "max_norm", None) is not None:  # A lookup rescales its table.
                for name, weight in list(layer.named_parameters(recurse=False)):
                    setattr(layer, name, copy.deepcopy(weight))
        yield


def state_of(model: nn.Module) -> list[Tensor]:
    """All that a step may advance: the buffers, the attributes and the random state."""
    values: list[Any] = [torch.default_generator, hash(random.getstate()), *model.buffers()]
    if numpy := sys.modules.get("numpy.random"):
        values += [int(numpy.get_state()[1].sum()), numpy.get_state()[2]]
    for layer in model.modules():
        # A model's own switch of checkpointing sets a flag.
        attributes = [
            v for k, v in vars(layer).items() if k != "_parameters" and "checkpoint" not in k
        ]
        values += tensors_in(attributes)
        values += [len(value) if isinstance(value, list) else value for value in attributes]
    values = [v.get_state() if isinstance(v, torch.Generator) else v for v in values]
    return [torch.as_tensor(v).detach() for v in values if isinstance(v, Tensor | int | float)]
