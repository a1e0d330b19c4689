"""Which norms of a model ran fused, and why the others did not."""

from collections.abc import Mapping

from torch import nn

from .._fusion.calls import is_marked
from ..norm_modules import BatchNormAct


def _reason(layer: nn.Module, was_joined: bool | None) -> str | None:
    if not is_marked(layer):
        return f"fuse() does not cover {type(layer).__name__}"
    if was_joined is None:
        return "it was not called, or our kernels do not take its call"
    if not was_joined:
        return "no nn.Sequential calls a covered activation next, so it ran alone on our kernels"
    return None


def reasons(model: nn.Module, records: Mapping[nn.Module, bool]) -> dict[str, str | None]:
    """By the name of each norm, why it did not run fused with an activation, or else None."""
    own = {id(layer.norm) for layer in model.modules() if isinstance(layer, BatchNormAct)}
    return {
        name or "model": _reason(layer, records.get(layer))
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.GroupNorm) or hasattr(layer, "running_var"))
        and id(layer) not in own
    }
