"""What must happen before an in-place op writes: the checks, and a copy for the producer."""

import torch
from torch import Tensor

from .. import _torch as internals
from .._autograd.producers import copy_for_producer
from .._kernels import layout


def prepare_write(op: str, input: Tensor, recording: bool) -> None:
    """Raise if input may not be overwritten. ``mark_dirty`` would check too late."""
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. "
            f"Clone the input of {op}, or pass inplace=False."
        )
    if layout.may_overlap(input):
        raise RuntimeError(
            f"{op}: more than one element of the written-to tensor refers to a single "
            f"memory location (shape {list(input.shape)}, strides {list(input.stride())}). "
            "Clone the input, or pass inplace=False."
        )
    if not recording:
        return
    copy_for_producer(input)
    is_leaf = input.requires_grad and internals.base_of(input).is_leaf
    if is_leaf or internals.is_restricted_view(input):
        # Stock refuses this before it writes, and words the reason best. Should it allow the
        # write after all, subtracting zero changes no value and saves nothing.
        input.sub_(input.new_zeros((), requires_grad=True))
