"""What ``recompute()`` may run again, and at what cost."""

from typing import Any, NamedTuple

import torch

from .. import _torch as internals


class Limits(NamedTuple):
    # A tensor is kept if rebuilding it would move more than this many times its bytes.
    most_moved: int = 12
    most_steps: int = 64  # How many recipes a plan may try.
    most_depth: int = 24  # A longer chain of ops would cost too much, so it is not remembered.
    # A slice that is a smaller part of its storage is kept. Each of many slices might otherwise
    # have all of the storage rebuilt or cloned for it.
    most_parts: int = 8
    small: int = 16  # A tensor this many times smaller than another costs nothing beside it.


LIMITS = Limits()
# Besides the pointwise ops. None of them draws random numbers, or adds in a varying order.
_NAMED = frozenset(
    name
    for names in (
        ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        ("native_layer_norm", "native_group_norm", "_fused_rms_norm", "mean", "sum"),
        ("gelu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "glu", "_prelu_kernel"),
        ("cat", "roll", "flip", "constant_pad_nd", "_to_copy", "upsample_nearest2d"),
        (f"{kind}_pad{dims}d" for kind in ("reflection", "replication") for dims in "123"),
        ("_weight_norm_interface", "renorm", "tril", "triu"),  # These make weights.
        ("activate",),  # This is our own.
    )
    for name in names
)


def _operator(space: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, space), name, None), overload or "default", None)


def replay_of(op: str) -> Any:
    """The operator to run in the place of one such as ``"aten::add_.Tensor"``, or None."""
    space, _, name = op.partition("::")
    name, _, overload = name.partition(".")
    pure = name if name.endswith("__") else name.removesuffix("_")
    given, found = (_operator(space, each, overload) for each in (name, pure))
    if found is None or torch.Tag.nondeterministic_seeded in found.tags:
        return None
    if torch.Tag.pointwise not in found.tags and pure not in _NAMED:
        return None
    read_only = [(argument, False) for argument, _ in internals.arguments_of(given)]
    is_alike = list(internals.arguments_of(found)) == read_only
    return found if is_alike and internals.returns_new_tensor(found) else None
