"""Tells a graph that is carried into the next step from two losses on one forward.

In both, a backward reaches nodes from before a step or an earlier backward. In the first
alone, a new forward has run since, and has taken a tensor with that old history.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ... import _torch as internals
from ..._autograd.graph import engine_call, inputs_of, leaf_of, nodes_of, walk
from ..._autograd.tensors import storage_of
from ..._saved import sites
from .. import advice
from ..errors import place, quote
from . import history, node_lines
from .node_lines import Entry


def leaves_of(node: Any) -> list[Any]:
    return [leaf for leaf in map(leaf_of, inputs_of(node)) if leaf is not None]


def reads(storage: int | None) -> Callable[[Any], bool]:
    """A test of whether a node takes the weight with this storage, or with None any weight."""
    return lambda node: any(storage in (None, storage_of(leaf)) for leaf in leaves_of(node))


def find(
    roots: Sequence[Any],
    entries: Sequence[Entry],
    boundary: int | None,
    is_forward: Callable[[Any], bool],
    is_at_fault: Callable[[Any], bool],
) -> Any:
    """The node of the tensor that was carried past a step, or None if none was.

    boundary is the first node after that step.
    """
    if boundary is None:
        return None
    # A stale weight that a new forward has read may be the only one that it has.
    stale = {number for number, use in history.uses(entries).items() if use.cure}
    for node in walk(roots, set()) if stale else ():
        if internals.sequence_number(node) in stale and any(map(is_at_fault, walk([node], set()))):
            return node
    fresh = [internals.sequence_number(n) for n in walk(roots, set(), boundary) if is_forward(n)]
    if not fresh:
        return None
    start = boundary
    if entries:  # What was made between the step and the new forward is carried as well.
        oldest = min(map(internals.sequence_number, walk(roots, set())))
        start = node_lines.start_of_line(entries, min(fresh), boundary)
        start = min(start, node_lines.first_repeat(entries, oldest, boundary) or start)
    taken = {source for node in walk(roots, set(), start) for source in inputs_of(node)}
    old = [
        node for node in taken if leaf_of(node) is None and internals.sequence_number(node) < start
    ]
    seen: set[Any] = set()
    old.sort(key=internals.sequence_number, reverse=True)
    return next((node for node in old if any(map(is_at_fault, walk([node], seen)))), None)


def over_a_step(storage: int, boundary: int | None, entries: Sequence[Entry]) -> Any:
    """The same in the running backward, for a weight that the step has changed."""
    if (call := engine_call()) is None:
        return None
    roots = nodes_of(internals.backward_roots(call))
    return find(roots, entries, boundary, reads(storage), reads(storage))


def account(node: Any, entries: Sequence[Entry], is_retained: bool) -> tuple[int, list[str], str]:
    """The site that made a carried tensor, the facts about it, and its cure."""
    number = internals.sequence_number(node)
    use = history.uses(entries).get(number, history.Use(number))
    made = node_lines.site_of(entries, use.node)
    name = use.variable
    where = f", as in {name.detaching()}" if name else ""
    if use.in_the_loop:
        where += f" (in the loop, {use.in_the_loop.detaching()})"
    if use.site >= 0:  # Without a name, that line is no place for a detach().
        reading = "before the next one" if name else "wherever it is kept. The next one"
        where += f", {reading} first reads it at {place(sites.site(use.site))}"
    cure = advice.CARRIED.format(tensor=f"`{name}`" if name else "That tensor", where=where)
    if name and name.may_grow:
        cure = advice.joined(advice.GROWING.format(items=(use.in_the_loop or name).parent), cure)
    facts = quote("Carried over from an earlier step by the tensor made at", made)
    return made, facts, advice.joined(use.cure or cure, is_retained and advice.DROP_RETAIN_GRAPH)
