"""Lets the pieces of ``chunk``, ``split`` and ``unbind`` be written, as slices may be.

Autograd cannot rebuild the history of a view that is one of several outputs of its node. So each
piece gets a node of its own, above the one that they share. Slicing instead would make the
backward of a long ``unbind`` quadratic.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _torch as internals
from ..._autograd.tensors import storage_of
from ..._torch import hooks
from .. import active


@internals.never_compiled
def _writable(whole: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    policy = active.policy() if torch.is_grad_enabled() else None
    if not (policy and policy.cures and storage_of(whole)):
        return pieces
    if whole.is_inference() or internals.is_restricted_view(whole) or internals.in_dual_level():
        return pieces
    if whole.requires_grad:
        pieces = list(map(torch.ops.aten.alias.default, pieces))
    for piece in pieces:
        internals.allow_writes(piece, True)
        policy.note_cured(piece, "forbidden_view")
    return pieces


def install(override_natively: Any) -> hooks.Hook:
    hooks.SPLIT_OPS.install(_writable, override_natively)
    return hooks.SPLIT_OPS
