"""PyTorch's own sample inputs."""

import functools

import pytest
import torch

import safe_ops

from ..harness import DEVICE, DTYPES, assert_same, reseed


@functools.cache
def op_infos():
    with torch.random.fork_rng(), torch.device("cpu"):  # Importing this sets the seed.
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if not info.variant_test_name}


def samples_of(info, dtype, requires_grad=False):
    """Those of ``info.sample_inputs()``, which spends most of its time inspecting the stack."""
    return list(info.sample_inputs_func(info, DEVICE, dtype, requires_grad))


def _pair(name):
    return getattr(safe_ops, name), getattr(torch.nn.functional, name)


CASES = {
    **{
        f"nn.functional.{name}": _pair(name)
        for name in ("relu", "leaky_relu", "relu6", "hardtanh", "threshold", "dropout")
    },
    "masked_fill": (
        lambda x, mask, _: safe_ops.masked_zero(x, mask),
        lambda x, mask, _: x.masked_fill(mask, 0),
    ),
    "add": (
        lambda x, other, **_: safe_ops.add_relu(x, other),
        lambda x, other, **_: (x + other).relu(),
    ),
    "argmax": (
        lambda x, dim=-1, **_: safe_ops.scatter_onehot(x, dim),
        lambda x, dim=-1, **_: x.scatter(dim, x.argmax(dim, keepdim=True), 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_opinfo_samples(backend, name, dtype):
    samples = samples_of(op_infos()[name], dtype)
    assert samples
    for sample in samples:
        for variant in (sample, sample.noncontiguous()):
            results = []
            for function in CASES[name]:
                reseed(1)
                x = variant.input.detach().requires_grad_()
                out = function(x, *variant.args, **variant.kwargs)
                results.append((out, *torch.autograd.grad(out, x, torch.full_like(out, 1.5))))
            assert_same(*results)
