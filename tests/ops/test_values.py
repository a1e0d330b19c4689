"""Values and gradients equal stock's, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import safe_ops

from ..harness import DTYPES, assert_same, values
from ..table import OPS, each_op, stock_of

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "sliced": lambda x: x[:, 1:, ::2],
    "unaligned": lambda x: x.flatten()[1:],
    "scalar": lambda x: x[0, 0, 0, 0],
    "short_lines": lambda x: x[..., :3],
}


def compare(op, base, view, inplace, make_grad=None, overwrite=False):
    """Run ours and stock on the same view of a copy of base."""
    if op.undefined_at_nan and base.is_cpu:
        base = base.masked_fill(base.isnan(), 0.5)
    operands = op.operands(view(base))
    shape = view(base).shape
    grad = make_grad(shape) if make_grad else values(*shape, dtype=base.dtype)
    if op.zeroes_dropped:
        grad = grad.nan_to_num(1, 2, -2)

    leaves = [base.clone().requires_grad_() for _ in range(2)]
    wanted = stock_of(op, view(leaves[0].clone()), *operands, inplace=inplace)
    wanted.backward(grad)

    x = view(leaves[1].clone())
    got = op(x, *operands, inplace=inplace)
    if inplace:
        assert got is x
    else:
        assert_same(x, view(base))
    assert_same(got, wanted)
    if overwrite:
        with torch.no_grad():
            for tensor in (got, *operands):
                tensor.zero_()
    got.backward(grad)
    # A view's backward adds into zeros, which stock and in-place ops do differently.
    assert_same(
        leaves[1].grad, leaves[0].grad, zero_signs=x._base is None and not op.zeroes_dropped
    )


@each_op()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_edge_values_in_every_type(backend, op, dtype):
    for inplace in (False, True):
        compare(op, values(11, 107, dtype=dtype), lambda x: x, inplace)


@each_op()
def test_every_layout_of_input_and_gradient(backend, op):
    for view in LAYOUTS.values():
        for inplace in (False, True):
            compare(op, values(2, 3, 5, 9), view, inplace)
    for make_grad in (
        lambda shape: values(*shape[::-1]).permute(3, 2, 1, 0),
        lambda shape: values(*shape, 2)[..., 0],
        lambda shape: torch.ones(()).expand(shape),
    ):
        compare(op, values(2, 3, 5, 9), LAYOUTS["channels_last"], False, make_grad)


@each_op()
def test_expanded_and_empty_inputs(backend, op):
    base = values(3, 1, 9, edges=False).round()
    compare(op, base, lambda x: x.expand(3, 4, 9), False, lambda shape: torch.zeros(shape) + 0.7)
    for inplace in (False, True):
        compare(op, values(3, 0, 9), lambda x: x, inplace)
        compare(op, values(3, 4, 9), lambda x: x[:, 4:].transpose(0, 2), inplace)


@each_op()
def test_large_input_on_two_threads(extension, two_threads, op):
    compare(op, values(301, 1003), lambda x: x, False)


def test_output_large_enough_for_streaming_stores(two_threads):
    x = torch.randn(2**22 + 77, requires_grad=True)
    for _ in range(3):  # Streaming needs memory that has been used before.
        out = safe_ops.leaky_relu(x, 0.5)
        assert torch.equal(out, torch.where(x > 0, x, x / 2))
        assert torch.equal(torch.autograd.grad(out, x, x)[0], out)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 9), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    slices = tuple(slice(draw(st.integers(0, n - 1)), None, draw(st.integers(1, 3))) for n in shape)
    return shape, lambda x: x[slices].permute(order)


@settings(max_examples=200)
@given(st.sampled_from(OPS), views(), st.sampled_from(DTYPES), st.booleans(), st.integers(0, 99))
def test_any_view_with_later_writes(backend, op, shape_and_view, dtype, inplace, seed):
    torch.manual_seed(seed)
    shape, view = shape_and_view
    compare(op, values(*shape, dtype=dtype), view, inplace, overwrite=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("p", [0.1, 0.25, 1 / 3, 0.9, 0.0, 1.0])
def test_dropout_scales_and_draws_as_stock(backend, dtype, p):
    x = values(500, dtype=dtype).requires_grad_()
    results = []
    for dropout in (torch.nn.functional.dropout, safe_ops.dropout):
        torch.manual_seed(3)
        results.append((dropout(x, p), torch.rand(3)))
    assert_same(*results)
    assert safe_ops.dropout(x, p, training=False) is x


def test_relu_dropout_gives_zero_for_an_infinite_gradient_that_was_dropped(backend):
    x = torch.ones(100, requires_grad=True)
    out = safe_ops.relu_dropout(x, 0.5)
    out.backward(torch.full_like(x, torch.inf))
    assert_same(x.grad, torch.where(out > 0, torch.inf, 0.0))


@pytest.mark.parametrize("size", [1, 7, 8, 256, 257, 32768, 32769])
def test_scatter_index_survives_narrowing(backend, size):
    x = torch.randn(2, size, requires_grad=True)
    index = torch.tensor([size - 1, 0], dtype=torch.int32)
    safe_ops.scatter_onehot(x, 1, index).sum().backward()
    assert_same(x.grad, torch.ones(2, size).scatter(1, index.long()[:, None], 0))


@pytest.mark.parametrize("shapes", [((4,), (3, 4)), ((3, 1), (1, 4)), ((2, 3, 4), (2, 1, 4))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_operands_widen_and_promote_as_in_stock(backend, shapes, dtype):
    x = torch.randn(shapes[0], requires_grad=True)
    other = torch.randn(shapes[1], dtype=dtype, requires_grad=True)
    for got, wanted, inputs in (
        (safe_ops.add_relu(x, other), (x + other).relu(), (x, other)),
        (safe_ops.masked_zero(x, other > 0), x.masked_fill(other > 0, 0), x),
    ):
        assert_same(got, wanted)
        assert_same(*(torch.autograd.grad(y.add(1).sum(), inputs) for y in (got, wanted)))


@pytest.mark.parametrize(
    "op", [op for op in OPS if "dropout" not in op.name], ids=lambda op: op.name
)
def test_under_no_grad_inference_mode_and_autocast(backend, op):
    x = values(4, 9, edges=False).requires_grad_()
    operands = op.operands(x)
    wanted = op.stock(x.detach(), *operands)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(op(x, *operands), wanted)
            assert_same(op(x.clone(), *operands, inplace=True), wanted)
            assert not op(x, *operands).requires_grad
    weight = torch.randn(9, 9)
    with torch.autocast(x.device.type, torch.bfloat16):
        got, wanted = op(x @ weight, *operands), op.stock(x @ weight, *operands)
    assert_same(got, wanted)
    assert_same(
        *(torch.autograd.grad(y.add_(1).sum(), x, retain_graph=True) for y in (got, wanted.clone()))
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.long(),
        lambda x: x.to_sparse(),
        lambda x: x.to_mkldnn(),
        lambda x: x.to("meta"),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
    ],
    ids=["integer", "sparse", "mkldnn", "meta", "nested", "subclass"],
)
def test_other_kinds_of_tensor_take_the_stock_op(extension, make):
    x = make(values(3, 4, edges=False))
    got, wanted = safe_ops.relu(x), torch.relu(x)
    assert type(got) is type(wanted)
    assert_same(
        *((y.values() if y.is_nested else y.to_dense()) for y in (got, wanted)), zero_signs=False
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_type_is_kept(backend, dtype):
    x, weight = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16)
    with torch.autocast(x.device.type, dtype):
        outs = [relu(x @ weight) for relu in (safe_ops.relu, torch.relu)]
    assert outs[0].dtype == dtype
    assert_same(*((out, torch.autograd.grad(out, x, x.detach())) for out in outs))
