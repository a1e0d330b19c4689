"""Masks that broadcast, and several winners in a line. tests/table.py has the common cases."""

import pytest
import torch

import safe_ops

from ..harness import DTYPES, assert_same, saved_bytes, values

SHAPE = 2, 3, 48, 64


def both_ways(op, x):
    x = x.clone().requires_grad_()
    out, saved = saved_bytes(lambda: op(x))
    grad = torch.arange(out.numel()).remainder(7).view(out.shape).to(out)
    return out, torch.autograd.grad(out, x, grad)[0], saved


@pytest.mark.parametrize("shape", [(), (64,), (48, 64), (2, 1, 1, 64), (3, 48, 1), (2, 1, 48, 64)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("expanded", [False, True])
def test_broadcast_mask_costs_a_bit_for_each_of_its_own_elements(backend, shape, layout, expanded):
    x, own = values(*SHAPE).contiguous(memory_format=layout), torch.rand(shape) < 0.5
    mask = own.expand(SHAPE) if expanded else own
    *got, saved = both_ways(lambda x: safe_ops.masked_fill(x, mask, -torch.inf), x)
    assert_same(got, both_ways(lambda x: x.masked_fill(mask, -torch.inf), x)[:2])
    assert saved == (own.numel() + 7) // 8 and got[0].is_contiguous() and got[1].is_contiguous()


def test_even_a_tiny_mask_costs_no_more_than_stocks(backend):
    for shape in [(), (1,), (2,), (1, 1, 2, 2), (3, 3)]:
        mask = torch.rand(shape) < 0.5
        assert (
            both_ways(lambda x, m=mask: safe_ops.masked_zero(x, m), values(*shape))[2]
            <= mask.nbytes
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_value_that_stock_takes(backend, dtype):
    x, mask = values(5, 9, dtype=dtype), torch.rand(9) < 0.5
    for value in (torch.finfo(dtype).min, torch.inf, torch.nan, -0.0, 3, True, 0.1, 1e-30):
        got = both_ways(lambda x, v=value: safe_ops.masked_fill(x, mask, v), x)
        assert_same(got[:2], both_ways(lambda x, v=value: x.masked_fill(mask, v), x)[:2])
        assert got[2] == 2


def test_bad_value_writes_nothing(backend):
    x, mask = torch.ones(4, dtype=torch.float16), torch.ones(4, dtype=torch.bool)
    for value, error in [(-1e9, RuntimeError), ("0", TypeError), (None, TypeError)]:
        with pytest.raises(error, match=r"overflow|masked_fill"):
            safe_ops.masked_fill(x, mask, value, inplace=True)
    assert x.eq(1).all()


@pytest.mark.parametrize("method", ["masked_fill", "masked_fill_"])
def test_patch_keeps_stocks_values_and_layouts(backend, method):
    mask = torch.rand(48, 64) < 0.5

    def op(x):
        return getattr(x * 1, method)(mask, -torch.inf)

    for layout, saved in [(torch.contiguous_format, 384), (torch.channels_last, mask.nbytes)]:
        x = values(*SHAPE).contiguous(memory_format=layout)
        *wanted, stocks = both_ways(op, x)
        with safe_ops.patch(ops="all"):
            *got, ours = both_ways(op, x)
            with pytest.raises(RuntimeError, match="only supports boolean"):
                getattr(x.clone().requires_grad_() * 1, method)(mask.float(), 0)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, check_stride=True)
        assert stocks - ours == mask.nbytes - saved


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(("dim", "k"), [(-1, 2), (-1, 8), (-1, 9), (-1, 64), (1, 3), (2, 5)])
def test_k_largest(backend, dim, k, hard):
    x = values(2, 3, 12, 64).round().contiguous(memory_format=torch.channels_last)
    index = x.argsort(dim=dim, descending=True, stable=True).narrow(dim, 0, k)
    out, grad, saved = both_ways(lambda x: safe_ops.scatter_onehot(x, dim, k=k, hard=hard), x)
    assert_same(out, (torch.zeros_like(x) if hard else x).scatter(dim, index, 1))
    assert_same(grad, both_ways(lambda x: x.clone() if hard else x.scatter(dim, index, 1), x)[1])
    assert saved <= min(index.numel(), x.numel() // 8 + 4)


@pytest.mark.parametrize("length", [0, 2, 70])
def test_index_of_any_length_may_repeat_and_be_expanded(backend, length):
    x = values(40, 64)
    for index in (torch.randint(64, (40, length)), torch.randint(64, (length,)).expand(40, -1)):
        *got, saved = both_ways(lambda x, i=index: safe_ops.scatter_onehot(x, -1, i), x)
        *wanted, stocks = both_ways(lambda x, i=index: x.scatter(-1, i, 1), x)
        assert_same(got, wanted)
        assert saved <= stocks / 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 5}, ValueError, "k is 5, but dim -1 has size 4"),
        ({"k": 0}, ValueError, "at least 1"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": 2, "index": [[0, 1]] * 3}, ValueError, "cannot be given with it"),
        ({"index": [[0, 1]] * 2}, RuntimeError, "index has shape"),
    ],
)
def test_bad_k_or_index_writes_nothing(backend, options, error, message):
    x = torch.zeros(3, 4)
    options = {key: torch.tensor(v) if key == "index" else v for key, v in options.items()}
    with pytest.raises(error, match=message):
        safe_ops.scatter_onehot(x, inplace=True, **options)
    assert not x.any()
