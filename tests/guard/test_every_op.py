"""No op of PyTorch's own sample set is blamed, or has its gradient changed, by a guard.

Nor by recompute().
"""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import safe_ops

from ..harness import assert_equal, reseed
from ..ops.test_opinfo import op_infos, samples_of

pytestmark = pytest.mark.slow


def gradients(info, sample):
    reseed(0)
    leaves = [t for t in tree_leaves([sample.input, sample.args]) if torch.is_tensor(t)]
    outs = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
    outs = [out for out in outs if torch.is_tensor(out) and out.requires_grad]
    if not outs or any(out.layout != torch.strided for out in outs):
        return []
    # The square saves each result, so that recompute() rebuilds those that it can.
    loss = sum(out.abs().sum() + out.square().abs().sum() for out in outs)
    return torch.autograd.grad(loss, [t for t in leaves if t.requires_grad], allow_unused=True)


@pytest.mark.filterwarnings("ignore")
def test_guards_change_no_ops_gradient(extension):
    compared = 0
    for info in op_infos().values():
        if torch.float64 not in info.supported_backward_dtypes("cpu"):
            continue
        samples = samples_of(info, torch.float64, requires_grad=True)
        for sample in samples[:: max(1, len(samples) // 2)]:
            try:
                wanted = gradients(info, sample)
            except RuntimeError:  # Stock cannot differentiate this sample.
                continue
            for guard in (
                safe_ops.protect(parameters="raise"),
                safe_ops.diagnose(),
                safe_ops.recompute(),
            ):
                with guard:
                    got = gradients(info, sample)
                assert_equal(got, wanted, msg=info.name)
            compared += 1
    assert compared > 700


@pytest.mark.parametrize("guard", [safe_ops.protect, safe_ops.recompute])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_kernel_that_asks_for_a_pointer_in_a_parallel_loop(extension, guard, reduction, is_inside):
    count = 1 << 14
    x = torch.randn(3, count, 4, requires_grad=True)
    labels = torch.ones(count, 1, dtype=torch.long), [3] * count, [1] * count

    def loss():
        return torch.nn.functional.ctc_loss(x.log_softmax(2), *labels, 0, reduction).square().sum()

    with guard():
        result = loss()
        got = torch.autograd.grad(result, x) if is_inside else None
    assert_equal(got or torch.autograd.grad(result, x), torch.autograd.grad(loss(), x))
