import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import safe_ops
from safe_ops._ops.pooling import try_max_pool2d

from ..harness import DEVICE, DTYPES, assert_same, needs_extension, saved_bytes, values
from .test_norm import native  # noqa: F401


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=120)
@given(
    shape=st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 19]), st.integers(1, 8), st.integers(1, 40)
    ),
    window=st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 1), pairs(1, 2)),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    dtype=st.sampled_from(DTYPES),
)
@pytest.mark.usefixtures("native")
def test_any_window_with_ties_and_nan(shape, window, flags, dtype):
    ceil_mode, relu, channels_last = flags
    x = values(*shape, dtype=dtype).round()
    x[0, 0] = -torch.inf
    if channels_last and DEVICE == "cuda":  # Stock gives a window of -inf to element 0 there.
        x = x.masked_fill(x == -torch.inf, -99)
    x = x.to(memory_format=torch.channels_last if channels_last else torch.preserve_format)
    x.requires_grad_()
    got = try_max_pool2d(x, *window, ceil_mode, relu=relu)
    assume(got is not None)
    wanted = F.max_pool2d(x.relu() if relu else x, *window, ceil_mode)
    assert_same(got, wanted)
    assert got.is_contiguous() == wanted.is_contiguous()
    # Small integers, whose sums are exact in any type and order.
    grad = torch.randint_like(wanted, -4, 4)
    grad[..., 0, 0] = torch.inf
    got.detach().zero_()
    assert_same(*(torch.autograd.grad(y, x, grad) for y in (got, wanted)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@needs_extension
def test_overlapping_sums_round_as_stocks_do_on_two_threads(two_threads, layout, dtype):
    x = (
        torch.randn(4, 16, 41, 43, dtype=dtype, device="cpu")
        .to(memory_format=layout)
        .requires_grad_()
    )
    got, wanted = safe_ops.relu_max_pool2d(x, 3, 2, 1), F.max_pool2d(x.relu(), 3, 2, 1)
    grad = torch.randn_like(wanted)
    assert_same(got, wanted)
    assert_same(*(torch.autograd.grad(y, x, grad) for y in (got, wanted)))


@pytest.mark.parametrize("shape", [(2, 5, 6), (1, 2, 5, 6)])
def test_gradcheck_and_gradgradcheck(backend, shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def function(x):
        return safe_ops.relu_max_pool2d(x, 3, 2, 1, ceil_mode=True).sin()

    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, x, **checks)


@pytest.mark.parametrize(
    ("kernel", "relu", "bits"), [(2, False, 2), (2, True, 4), (3, True, 4), (5, False, 8)]
)
@pytest.mark.usefixtures("native")
def test_keeps_only_the_packed_place(kernel, relu, bits):
    x = torch.randn(2, 4, 30, 30, requires_grad=True)
    out, kept = saved_bytes(lambda: try_max_pool2d(x, kernel, relu=relu))
    assert kept == out.numel() * bits // 8 + x.dim()


@pytest.mark.parametrize(
    "options", [{"kernel_size": 16}, {"kernel_size": 2, "return_indices": True}]
)
def test_uncovered_option_takes_the_stock_op(backend, options):
    x = torch.randn(1, 2, 17, 17, requires_grad=True)
    assert_same(safe_ops.relu_max_pool2d(x, **options), F.max_pool2d(x.relu(), **options))


@pytest.mark.parametrize(
    "options", [(0,), (2, 0), (2, 2, 2), (9,), (2.0,), ((2, 2, 2),), (2, 1, 0, 0)]
)
def test_bad_argument_gets_stocks_error(backend, options):
    x = torch.randn(1, 2, 5, 5, requires_grad=True)
    with pytest.raises((RuntimeError, TypeError)) as stock:
        F.max_pool2d(x, *options)
    with pytest.raises(stock.type) as ours:
        safe_ops.relu_max_pool2d(x, *options)
    assert str(ours.value) == str(stock.value)
