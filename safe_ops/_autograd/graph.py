"""Walks an autograd graph from Python, and finds the call that started its backward."""

import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from .. import _torch as internals
from .._kernels import native

# Python may be shown only so many nodes: see internals.running_node().
MOST_NODES = 10_000  # In one walk.
MOST_SHOWN = 2000  # In one forward or backward, as they are made or run.


def leaf_of(node: Any) -> Any:
    return None if internals.is_function_node(node) else getattr(node, "variable", None)


def inputs_of(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def walk(roots: Iterable[Any], seen: set[Any], first: int = 0) -> Iterator[Any]:
    """The nodes under these, but for leaves, those seen, and those numbered below first."""
    waiting = list(roots)
    while waiting and len(seen) < MOST_NODES:
        node = waiting.pop()
        if node not in seen and leaf_of(node) is None and internals.sequence_number(node) >= first:
            seen.add(node)
            waiting += inputs_of(node)
            yield node


class OwnHook(functools.partial):  # type: ignore[type-arg]
    """A hook of ours on a node. It reads no tensor of the program's."""


class PythonCode(NamedTuple):
    """What a backward will run of it."""

    functions: list[Any]  # The nodes of custom Functions.
    tables: list[dict[int, Any]]  # Of hooks, on nodes and on tensors.
    is_whole: bool = True  # Or the graph was too large to walk.


def nodes_of(roots: Sequence[Any]) -> list[Any]:
    """Of the tensors or the edges that a backward starts from."""
    return [node for r in roots if (node := getattr(r, "grad_fn", getattr(r, "node", None)))]


def note_hooks(tensor: Tensor, table: Any) -> None:
    """With no extension, a node does not show the hooks of its tensor."""
    if not native.loaded() and (metadata := getattr(tensor.grad_fn, "metadata", None)) is not None:
        metadata.setdefault(__name__, {})[id(table())] = table()


def _table_of(register: Callable[[Any], Any]) -> dict[int, Any]:
    handle = register(OwnHook(print))
    table = handle.hooks_dict_ref()
    handle.remove()
    return table


def python_code_under(roots: Sequence[Any]) -> PythonCode:
    if (extension := native.loaded()) and all(isinstance(root, Tensor) for root in roots):
        return PythonCode(*extension.python_code_under(roots))
    functions, tables, seen = list[Any](), list[dict[int, Any]](), set[Any]()
    for node in walk(nodes_of(roots), seen):
        inner = internals.inner_node(node)
        functions += [inner] * internals.is_function_node(inner)
        tables += map(_table_of, (node.register_prehook, node.register_hook))
        tables += node.metadata.get(__name__, {}).values()
        for source in inputs_of(node):
            if (leaf := leaf_of(source)) is not None:
                tables += map(_table_of, (source.register_prehook, source.register_hook))
                tables += internals.hook_tables_of(leaf)
    return PythonCode(functions, tables, len(seen) < MOST_NODES and not native.loaded())


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def engine_call() -> FrameType | None:
    """The frame that started the running backward. On a GPU it waits on another thread."""
    code = internals.engine_call_code()
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code is code]
    own = next((frame for frame in frames() if frame.f_code is code), None)
    return own or (waiting[0] if len(waiting) == 1 else None)


class _Running:
    """The graph of one backward, with its edges turned round, as far as it could be walked."""

    def __init__(self) -> None:
        call, seen = engine_call(), set[Any]()
        self.users: dict[Any, list[Any]] = defaultdict(list)
        for node in walk(nodes_of(internals.backward_roots(call)) if call else [], seen):
            for source in inputs_of(node):
                self.users[source].append(node)
        self.is_whole = 0 < len(seen) < MOST_NODES
        self.oldest = min(map(internals.sequence_number, seen), default=-1)

    def forget(self) -> None:
        self.users.clear()


_running: weakref.WeakValueDictionary[int, _Running] = weakref.WeakValueDictionary()


def running() -> _Running | None:
    """None if no backward is running, or if its nodes cannot all be found."""
    try:
        if (number := internals.running_backward()) < 0:
            return None
        if (found := _running.get(number)) is None:
            found = _running[number] = _Running()
            internals.after_backward(found.forget)  # The engine holds this until it ends.
    except AttributeError:  # This torch lacks one of those names.
        return None
    return found if found.is_whole else None


def oldest_node() -> int:
    """The lowest sequence number in the running backward, or -1 if that is not known."""
    return found.oldest if (found := running()) else -1
