"""Chooses the cure for a step that has come between the backward calls of two losses."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._autograd.graph import walk
from .. import advice
from . import calls, carried, variables


def cure(roots: Sequence[Any], tick: int) -> str:
    """roots are the nodes of the second loss, and the step came after this tick.

    A GAN's second loss has weights of its own, which the optimizer that stepped does not hold.
    """
    weights = {id(leaf): leaf for node in walk(roots, set()) for leaf in carried.leaves_of(node)}
    stepped = {key for key, w in weights.items() if calls.writes.get(w, calls.Event()).tick > tick}
    values = (value for _, value in variables.in_reach(variables.FAR))
    found = (value for value in values if issubclass(type(value), torch.optim.Optimizer))
    held = {frozenset(id(p) for group in o.param_groups for p in group["params"]) for o in found}
    steppers = [keys for keys in held if keys & stepped]
    is_shared = any(sum(key in keys for keys in steppers) > 1 for key in stepped)
    has_own = bool(set(weights).difference(stepped, *steppers))
    return advice.TWO_LOSSES if has_own and not is_shared else advice.SAME_WEIGHTS
