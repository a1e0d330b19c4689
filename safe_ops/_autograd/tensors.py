"""Finds tensors in containers, and tells their storages apart."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch as internals

_CONTAINERS = list, tuple, dict, collections.deque
_ATOMS = {int, float, bool, str, type(None), torch.Size}


def storage_of(value: object) -> int:
    """The identity of a strided tensor's storage, or 0 for anything without its own."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return 0
    if value.is_quantized or internals.is_wrapper(value) or internals.has_python_dispatch(value):
        return 0
    return internals.storage_id(value)


def version_or_zero(tensor: Tensor) -> int:
    """An inference tensor has no version."""
    return 0 if tensor.is_inference() else internals.version_of(tensor)


def strided_copy(tensor: Tensor) -> Tensor:
    """A clone with the same strides, since those decide the order of later sums."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return (is_dataclass or isinstance(value, types.SimpleNamespace)) and hasattr(value, "__dict__")


def tensors_in(value: Any, seen: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """Those in any nest of sequences, dicts, dataclasses and namespaces."""
    if isinstance(value, Tensor):
        yield value
    elif type(value) not in _ATOMS and id(value) not in seen:
        parts = (
            value if isinstance(value, _CONTAINERS) else vars(value) if _is_record(value) else ()
        )
        seen = (*seen, id(value))  # It may hold itself.
        for item in parts.values() if isinstance(parts, dict) else parts:
            yield from tensors_in(item, seen)


def mapped(value: Any, function: Callable[[Tensor], Tensor], seen: tuple[int, ...] = ()) -> Any:
    """A copy of such a nest, of the same types, with the function applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if id(value) in seen or next(tensors_in(value), None) is None:
        return value
    seen = (*seen, id(value))
    if isinstance(value, tuple):  # A subclass may take other arguments, and torch's refuse this.
        items = [mapped(item, function, seen) for item in value]
        if hasattr(value, "n_fields"):
            return type(value)(items)
        twin: Any = tuple.__new__(type(value), items)
        getattr(twin, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return twin
    twin = copy.copy(value)
    parts: Any = twin if isinstance(twin, _CONTAINERS) else vars(twin)
    for key, item in list(parts.items() if isinstance(parts, dict) else enumerate(parts)):
        parts[key] = mapped(item, function, seen)
    return twin
