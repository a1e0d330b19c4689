import contextlib

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import safe_ops

from .networks import images, loss_of

OFFLOADS = {
    "none": contextlib.nullcontext,
    "save_on_cpu": save_on_cpu,
    # As pin_memory=True does on a GPU, this makes the recomputation change its layout.
    "made_contiguous": lambda: saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t),
}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_checkpoint_and_offloading_on_channels_last_input(pair, reentrant, offload):
    def run(model):
        x = images().to(memory_format=torch.channels_last).requires_grad_()
        with OFFLOADS[offload]():
            out = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        loss_of(model, out).backward()
        return x.grad, model.conv.weight.grad

    assert_close(*pair(run))


def test_compiled_mask_recomputed_in_another_layout():
    torch.compiler.reset()
    compiled = torch.compile(lambda t: safe_ops.relu(t), backend="aot_eager", dynamic=False)
    x = images().to(memory_format=torch.channels_last).requires_grad_()
    with OFFLOADS["made_contiguous"]():
        out = checkpoint(compiled, x, use_reentrant=False)
    assert_close(torch.autograd.grad(out.sum(), x)[0], (x > 0).float())


def test_checkpoint_whose_backward_left_the_patch_is_refused(extension):
    x = images().requires_grad_()
    with safe_ops.patch():
        out = checkpoint(torch.relu, x, use_reentrant=False)
    with pytest.raises(torch.utils.checkpoint.CheckpointError):
        out.sum().backward()


def test_autocast(pair):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            out = model(images())
        return out.clone(), torch.autograd.grad(loss_of(model, out), model.conv.weight)

    assert_close(*pair(run), rtol=0, atol=0)
