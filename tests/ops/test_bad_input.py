import pytest
import torch
import torch.nn.functional as F

import safe_ops
from safe_ops import add_relu, masked_zero, scatter_onehot

from ..harness import assert_same


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *[(name, ()) for name in ("relu", "leaky_relu", "relu6", "hardtanh", "dropout")],
        *[(name, ()) for name in ("relu_dropout", "scatter_onehot")],
        ("threshold", (0.0, 1.0)),
        ("masked_zero", (flags(1),)),
        ("add_relu", (torch.ones(1),)),
        ("relu_max_pool2d", (2,)),
    ],
)
def test_non_tensor_is_named(backend, function, arguments):
    with pytest.raises(TypeError, match=f"{function}: input must be a Tensor, not list"):
        getattr(safe_ops, function)([1.0], *arguments)


CASES = {
    "mask_type": (lambda x: masked_zero(x, x.clone(), inplace=True), TypeError, "must be bool"),
    "mask_list": (
        lambda x: masked_zero(x, [True], inplace=True),
        TypeError,
        "mask must be a Tensor",
    ),
    "mask_none": (lambda x: masked_zero(x, None, inplace=True), TypeError, "mask must be a Tensor"),
    "mask_shape": (lambda x: masked_zero(x, flags(5)), RuntimeError, "does not broadcast"),
    "mask_widens": (
        lambda x: masked_zero(x, flags(2, 3, 9), inplace=True),
        RuntimeError,
        "broadcast to",
    ),
    "mask_device": (
        lambda x: masked_zero(x, flags(9).to("meta"), inplace=True),
        RuntimeError,
        "is on meta",
    ),
    "other_shape": (
        lambda x: add_relu(x, torch.ones(5), inplace=True),
        RuntimeError,
        "does not broadcast",
    ),
    "other_device": (lambda x: add_relu(x, x.to("meta"), inplace=True), RuntimeError, "is on meta"),
    "other_number": (lambda x: add_relu(x, 1.0, inplace=True), TypeError, "other must be a Tensor"),
    "dim": (lambda x: scatter_onehot(x, 2, inplace=True), IndexError, "dim 2 is out of range"),
    "dim_type": (lambda x: scatter_onehot(x, 1.0, inplace=True), TypeError, "dim must be an int"),
    "dim_empty": (lambda x: scatter_onehot(x[:, :0], inplace=True), IndexError, "size 0"),
    "index_type": (
        lambda x: scatter_onehot(x, 1, torch.ones(3), inplace=True),
        TypeError,
        "integers",
    ),
    "index_shape": (
        lambda x: scatter_onehot(x, 1, flags(2).long(), inplace=True),
        RuntimeError,
        r"\[3, 1\] or \[3\]",
    ),
    "index_device": (
        lambda x: scatter_onehot(x, 1, flags(3).long().to("meta"), inplace=True),
        RuntimeError,
        "is on meta",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_clear_error_with_nothing_written(backend, case):
    call, error, message = CASES[case]
    x = torch.randn(3, 9, requires_grad=True).clone()
    before = x.detach().clone()
    with pytest.raises(error, match=message):
        call(x)
    assert_same(x.detach(), before)
    assert x._version == 0


@pytest.mark.parametrize("bad", [-1, 9])
@pytest.mark.parametrize("hard", [False, True])
def test_index_out_of_range_writes_nothing(extension, bad, hard):
    x = torch.zeros(3, 9)
    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
        scatter_onehot(x, 1, torch.tensor([0, 1, bad]), hard=hard, inplace=True)
    assert not x.any()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("leaky_relu", ("steep",)),
        ("leaky_relu", (1e300,)),
        ("hardtanh", (1.0, -1.0)),
        ("threshold", (None, 1.0)),
        ("dropout", (1.5,)),
        ("dropout", (-0.1,)),
    ],
)
def test_bad_constant_gets_stocks_error(backend, name, arguments):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(Exception) as stock:
        getattr(F, name)(x, *arguments)
    with pytest.raises(stock.type) as ours:
        getattr(safe_ops, name)(x, *arguments)
    assert str(ours.value) == str(stock.value)


def test_freed_storage_is_not_read(backend):
    x = torch.randn(1000, requires_grad=True).clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        safe_ops.relu(x)
