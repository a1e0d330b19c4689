"""Why a backward has reached a graph that an earlier one has freed."""

from typing import Any, NamedTuple

from torch import Tensor

from ... import _torch as internals
from ..._autograd import slots
from ..._autograd.graph import walk
from ..._saved import sites
from .. import advice
from ..errors import quote
from . import calls, carried, history, node_lines, two_losses


class Account(NamedTuple):
    facts: list[str]
    cure: str
    site: int  # The line at fault.


def _is_stale(freed: list[Any], tick: int) -> bool:
    """Whether a weight of the freed part has changed since. Keeping that graph would not help."""
    leaves = (leaf for node in walk(freed, set()) for leaf in carried.leaves_of(node))
    return any(calls.writes.get(leaf, calls.Event()).tick > tick for leaf in leaves)


def explain(site: int, losses: list[Tensor], reentrant: int) -> Account:
    """reentrant is the site of the latest reentrant checkpoint to have run again, or -1."""
    roots: list[Any] = [tensor.grad_fn for tensor in losses if tensor.grad_fn]
    facts, entries = quote("Reached again by the backward at", site), node_lines.entries()
    # This backward has freed the newer nodes itself.
    newest = history.backwards[-1].next_node if history.backwards else 0
    older = (node for node in walk(roots, set()) if internals.sequence_number(node) < newest)
    freed = [node for node in older if slots.was_freed(node)]
    born = freed and node_lines.entry_of(entries, min(map(internals.sequence_number, freed)))
    earlier = [b for b in history.since(born.tick if born else 0) if not b.retains_graph]
    if roots and not freed:  # No earlier backward has had any part of this graph.
        earlier = []
    if roots and not earlier and reentrant >= 0:
        facts = [*quote("Freed by the backward of the checkpoint at", reentrant), *facts]
        return Account(facts, advice.REENTRANT, reentrant)
    if not roots or not earlier:
        carrying = advice.CARRIED.format(tensor="Otherwise a tensor", where="")
        return Account(
            facts, f"We cannot tell which backward. {advice.SHARED_FORWARD} {carrying}", -1
        )
    if (derivative := history.derivative_in(losses)) in earlier and derivative:
        facts = [*quote("Freed by the call at", derivative.site), *facts]
        return Account(facts, advice.DERIVATIVE, derivative.site)

    is_loop = any(sites.site(b.site)[:2] == sites.site(site)[:2] for b in earlier)
    is_stale = _is_stale(freed, earlier[0].tick)
    for backward in reversed(earlier) if is_loop or is_stale else ():
        boundary = node_lines.first_node_after(entries, backward.tick)
        # A frozen model has no weight by which its new forward could be known.
        for is_forward in (carried.reads(None), lambda _: is_loop and is_stale):
            if node := carried.find(roots, entries, boundary, is_forward, slots.was_freed):
                made, about, cure = carried.account(node, entries, is_retained=False)
                return Account([*about, *facts], cure, made)
    cure = two_losses.cure(roots, earlier[0].tick) if is_stale else advice.SHARED_FORWARD
    made = node_lines.site_of(entries, internals.sequence_number(roots[0]))
    freed = quote("Freed by the backward at", earlier[0].site)
    facts = [*quote("The loss was made at", made), *freed, *facts]
    return Account(facts, cure, -1)
