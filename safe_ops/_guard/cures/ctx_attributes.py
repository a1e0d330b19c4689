"""The tensors that a Function keeps as ``ctx.x``, which autograd does not check."""

import contextlib
import operator
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..._autograd.tensors import mapped, storage_of, tensors_in

_FEW = 32


class Attribute:
    """What a guard has packed of one attribute, by the identity of each tensor in its value.

    Functions often share one list that grows. Packing all of it for each would take quadratic
    time. So they share this object too, for as long as nothing has been overwritten.
    """

    def __init__(self, name: str, value: Any, packer: object, overwrites: int | None) -> None:
        self.name, self.packer, self.overwrites = name, packer, overwrites
        self.packed: dict[int, Any] = {}
        self.dirty: set[int] = set()  # Those that the Function has written in place.
        # Holding a list keeps its identity its own, and those of its items.
        self._list, self._items = value if type(value) is list else None, list[Any]()

    def extends_to(self, value: list[Any], packer: object, overwrites: int | None) -> bool:
        if overwrites is None or (packer, overwrites) != (self.packer, self.overwrites):
            return False
        return len(value) >= len(self._items) and all(map(operator.is_, self._items, value))

    def new_part_of(self, value: Any) -> Any:
        if self._list is None or value is not self._list:
            return value
        new = value[len(self._items) :]
        self._items += new
        return new


_of_lists: weakref.WeakValueDictionary[int, Attribute] = weakref.WeakValueDictionary()


def pack(ctx: Any, policy: Any) -> list[Attribute]:
    dirty = set(map(storage_of, ctx.dirty_tensors or ()))
    attributes, overwrites = [], policy.engine.count_overwrites()
    for name, value in vars(ctx).items():
        if name.startswith("safe_ops_"):
            continue
        attribute = _of_lists.get(id(value))
        if attribute is None or not attribute.extends_to(value, policy, overwrites):
            attribute = Attribute(name, value, policy, overwrites)
        for tensor in tensors_in(attribute.new_part_of(value)):
            if not storage_of(tensor) or not tensor.numel() or tensor.is_inference():
                continue
            if storage_of(tensor) in dirty:  # Its version has yet to move, so take a new counter.
                attribute.dirty.add(id(tensor))
            alias = tensor.data if id(tensor) in attribute.dirty else tensor
            attribute.packed[id(tensor)] = policy.pack(alias, keeps=False)
        if attribute.packed:
            attributes.append(attribute)
            if type(value) is list and len(value) > _FEW:
                _of_lists[id(value)] = attribute
    return attributes


def suspects(attributes: list[Attribute], engine: Any) -> list[Attribute]:
    """Those in which a tensor may have been overwritten. A short one is always looked at."""
    overwrites = engine.count_overwrites()
    if overwrites is None:
        return attributes
    return [a for a in attributes if len(a.packed) <= _FEW or a.overwrites != overwrites]


@contextlib.contextmanager
def replacing(ctx: Any, replacements: dict[int, Tensor]) -> Iterator[None]:
    """Let backward find other tensors in the place of some."""
    table = vars(ctx)
    originals = {
        name: value
        for name, value in table.items()
        if replacements and any(id(t) in replacements for t in tensors_in(value))
    }
    given = {
        name: mapped(value, lambda t: replacements.get(id(t), t))
        for name, value in originals.items()
    }
    table.update(given)
    try:
        yield
    finally:
        table.update({name: originals[name] for name in given if table.get(name) is given[name]})
