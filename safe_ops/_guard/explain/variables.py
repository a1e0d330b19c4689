"""Finds what the user's code calls an object. It runs none of that code."""

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _torch as internals
from ..._autograd.graph import frames
from ..._saved import sites

_MOST_ITEMS = 1024  # Of one container, from its end.
FAR, NEAR = 20_000, 500  # How many values a search looks at, nearest first.
_PLAIN = frozenset({int, float, bool, str, type(None)})
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_SEQUENCES = list, tuple, collections.deque
_NOT_HOLDERS = Tensor, type, types.ModuleType, types.FunctionType, types.MethodType


class Variable(NamedTuple):
    """An expression, such as ``model.memory.states[0]``."""

    name: str
    parent: "Variable | None" = None
    sequence: type | None = None  # The parent's type, if that is a list or tuple of tensors alone.
    is_attribute: bool = False  # Whether the way to it goes through one.
    may_grow: bool = False  # Whether the parent is a list or a deque.

    def __str__(self) -> str:
        return self.name

    def detaching(self) -> str:
        """A statement that detaches it. The items beside it are most likely state as well."""
        if self.sequence is None:
            return f"{self} = {self}.detach()"
        items = f"t.detach() for t in {self.parent}"
        return f"{self.parent} = " + (f"[{items}]" if self.sequence is list else f"tuple({items})")


@functools.lru_cache(maxsize=1024)
def _fields_of(kind: Any) -> list[Any]:
    """Python's own descriptors of an object's ``__dict__`` and slots."""
    built_in = types.GetSetDescriptorType, types.MemberDescriptorType
    return [
        field
        for base in kind.__mro__
        for name, field in vars(base).items()
        if isinstance(field, built_in)
        and (name == "__dict__" or ("__slots__" in vars(base) and name != "__weakref__"))
    ]


def _attributes(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    if issubclass(kind, _NOT_HOLDERS):
        return {}
    found: dict[str, Any] = {}
    for field in _fields_of(kind):
        with contextlib.suppress(AttributeError):  # A slot may be empty.
            held = field.__get__(value)
            found |= held if field.__name__ == "__dict__" else {field.__name__: held}
    if issubclass(kind, nn.Module) and "training" in found:
        found = {name: item for name, item in found.items() if name not in _OF_ANY_MODULE}
        found |= internals.state_tables(value)[1] | internals.children_table(value)
    return found


def _last_items(sequence: Any) -> tuple[int, list[Any]]:
    """The place of the first of them, and the items."""
    base: Any = next(base for base in _SEQUENCES if issubclass(type(sequence), base))
    if base is collections.deque:
        items = list(itertools.islice(base.__reversed__(sequence), _MOST_ITEMS))[::-1]
    else:
        items = list(base.__getitem__(sequence, slice(-_MOST_ITEMS, None)))
    return base.__len__(sequence) - len(items), items


def _not_plain(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(key, item) for key, item in pairs if type(item) not in _PLAIN]


def _parts(variable: Variable, value: Any) -> Iterator[tuple[Variable, Any]]:
    """Those that could hold a tensor."""
    kind, within = type(value), variable.is_attribute
    if issubclass(kind, _SEQUENCES):
        first, items = _last_items(value)
        is_state = kind in (list, tuple) and all(issubclass(type(t), Tensor) for t in items)
        for place, item in _not_plain(enumerate(items, first)):
            name = f"{variable.name}[{place}]"
            sequence, may_grow = kind if is_state else None, not issubclass(kind, tuple)
            yield Variable(name, variable, sequence, within, may_grow), item
    elif issubclass(kind, dict):
        last = list(itertools.islice(reversed(dict.items(value)), _MOST_ITEMS))
        for key, item in _not_plain(last):
            if type(key) in (str, int):
                yield Variable(f"{variable.name}[{key!r}]", variable, None, within), item
    else:
        for key, item in _not_plain(_attributes(value).items()):
            step = f"[{key}]" if str(key).isdigit() else f".{key}"
            yield Variable(variable.name + step, variable, None, True), item


def reachable(named: Iterable[tuple[str, Any]], most: int) -> Iterator[tuple[Variable, Any]]:
    """These values, and then their items and attributes, to any depth."""
    waiting = collections.deque((Variable(name), value) for name, value in named)
    seen: dict[int, Any] = {}
    for count in range(most + len(waiting)):
        if not waiting:
            return
        variable, value = waiting.popleft()
        yield variable, value
        if id(value) not in seen and count + len(waiting) < most:
            seen[id(value)] = value
            with contextlib.suppress(RuntimeError):  # Another thread has changed its size.
                waiting += _parts(variable, value)


def names_in(frame: types.FrameType) -> list[tuple[str, Any]]:
    """Notebooks keep earlier results under names such as ``_`` and ``Out``."""
    names = {**(frame.f_globals if sites.is_users(frame) else {}), **frame.f_locals}
    return [
        (n, value)
        for n, value in names.items()
        if n.strip("_")[:1].isalpha() and n != "Out" and n[:2] != "__"
    ]


def _stack(lasting: Container[types.CodeType] = ()) -> list[types.FrameType]:
    """The user's frames come first, and the outermost of them before the others.

    A library that only launches the user's script or loop, as IPython and pytest do, is left out.
    So are our own frames, which would form a cycle with the list and keep their callers' tensors.
    """
    found, is_launcher = [], False
    for frame in filter(sites.is_outside_torch, frames()):
        if sites.is_users(frame):
            is_launcher |= frame.f_code in lasting or frame.f_code.co_name == "<module>"
        if sites.is_users(frame) or not is_launcher:
            found.append(frame)
    return sorted(found, key=sites.is_users)[::-1]


def in_reach(most: int) -> Iterator[tuple[Variable, Any]]:
    return reachable((pair for frame in _stack() for pair in names_in(frame)), most)


def variable_of(wanted: object) -> Variable | None:
    """Its shortest name."""
    return next((v for v, item in in_reach(NEAR) if item is wanted and v.name != "self"), None)


class Holder(NamedTuple):
    """What keeps a tensor from one step to the next."""

    variable: Variable
    in_the_loop: Variable | None  # The same for the code that calls backward, if that differs.
    owner: Any  # The object whose attribute it is, if any.


def running_objects() -> list[Any]:
    """Weak references to each ``self`` on the stack, outside torch, the innermost first."""
    found = []
    for frame in frames():
        if frame.f_code.co_varnames[:1] == ("self",) and sites.is_outside_torch(frame):
            with contextlib.suppress(TypeError):
                found.append(weakref.ref(frame.f_locals.get("self")))
        if sites.is_users(frame) and frame.f_code.co_name == "<module>":
            break  # Whatever is further out has only launched the script.
    return found


def _tensors_under(roots: list[tuple[str, Any]]) -> list[tuple[Variable, Tensor, Any]]:
    """Each with the object that holds it, the nearest first."""
    values = {id(variable): (variable, value) for variable, value in reachable(roots, FAR)}
    return [
        (variable, value, variable.parent and values[id(variable.parent)][1])
        for variable, value in values.values()
        if issubclass(type(value), Tensor)
    ]


class Search:
    """The tensors that outlive a step. lasting has the functions that ran the last backward.

    A local of any other, such as a ``forward``, may be set many times in a step. Detaching that
    would cut the gradient within the step, so it is never named.
    """

    def __init__(self, lasting: Container[types.CodeType]) -> None:
        self._lasting = lasting
        self._of_objects: dict[int, list[tuple[Variable, Tensor, Any]]] = {}

    @functools.cached_property
    def _outer(self) -> list[tuple[Variable, Tensor, Any]]:
        lasting = self._lasting
        named = ((f, *pair) for f in _stack(lasting) for pair in names_in(f))
        roots = [(n, v) for f, n, v in named if f.f_code in lasting or f.f_globals.get(n) is v]
        return _tensors_under(roots)

    def _own(self, readers: list[Any]) -> Iterator[tuple[Variable, Tensor, Any]]:
        for reader in (each for reference in readers if (each := reference()) is not None):
            if id(reader) not in self._of_objects:
                self._of_objects[id(reader)] = _tensors_under([("self", reader)])
            yield from self._of_objects[id(reader)]

    def holder_of(self, is_wanted: Callable[[Tensor], bool], readers: list[Any]) -> Holder | None:
        """readers are the objects that were running when the tensor was read."""
        found = []
        for tensors in (self._own(readers), self._outer):
            hits = [(variable, owner) for variable, value, owner in tensors if is_wanted(value)]
            # A variable that only has the value of an item is set again from that.
            hits.sort(key=lambda hit: (not hit[0].is_attribute, hit[0].parent is None))
            found += hits[:1]
        if not found:
            return None
        (first, _), (last, owner) = found[0], found[-1]
        return Holder(first, last if last.is_attribute and last.name != first.name else None, owner)
