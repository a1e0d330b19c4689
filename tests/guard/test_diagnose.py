import contextlib
import pickle

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops import InplaceError, diagnose

from ..harness import EmptyMode, assert_equal, assert_same
from . import writers
from .writers import CASES


@pytest.mark.parametrize("name", CASES)
def test_names_the_writer_the_saver_and_the_kind(extension, name):
    case = CASES[name]
    with pytest.raises(InplaceError) as caught, diagnose():
        case.run()
    error, message = caught.value, str(caught.value)
    assert error.kind == case.kind
    is_unseen = name == "storage_swapped" and not extension  # No function mode sees set_().
    line = None if is_unseen else case.line("# writes")
    assert (error.written_at and error.written_at.lineno) == line
    assert error.saved_at.filename == writers.__file__
    assert case.line("# saves") in (None, error.saved_at.lineno)
    assert ("Stock PyTorch misses" in message) != case.seen_by_stock
    assert len(message.splitlines()) <= 20 and "site-packages" not in message


def test_message_has_lines_op_shape_and_cure(extension):
    with pytest.raises(InplaceError) as caught, diagnose():
        CASES["through_a_view"].run()
    copy = pickle.loads(pickle.dumps(caught.value))
    for part in ("y.t()[1, ::2] = 3", "y = net(x).sigmoid()", "by Sigmoid", "[5, 4]", "protect()"):
        assert part in str(copy)
    assert (copy.kind, copy.written_at) == (caught.value.kind, caught.value.written_at)


def test_write_after_the_block_is_still_caught(extension):
    with diagnose():
        y = torch.ones(2, requires_grad=True).exp()
    y.data.add_(1)
    with pytest.raises(InplaceError) as caught:
        y.sum().backward()
    if extension:
        assert caught.value.written_at.line == "y.data.add_(1)"


MODELS = {
    "convolutional": lambda: nn.Sequential(
        nn.Conv1d(5, 5, 1),
        nn.BatchNorm1d(5),
        nn.ReLU(True),
        nn.InstanceNorm1d(5, track_running_stats=True),
        nn.Dropout(),
    ),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16),
    "lstm": lambda: nn.LSTM(8, 4, 2),
    "gru": lambda: nn.GRU(8, 4),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "guard", [diagnose, lambda: safe_ops.protect(parameters="raise")], ids=["diagnose", "protect"]
)
def test_quiet_on_ordinary_training(extension, name, dtype, guard):
    def train():
        torch.manual_seed(0)
        model = MODELS[name]().to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for batches in torch.randn(2, 2, 3, 5, 8, dtype=dtype):
            outs = [model(batch) for batch in batches]
            sum((o[0] if isinstance(o, tuple) else o).sin().sum() for o in outs).backward()
            optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    with EmptyMode() if guard is diagnose and not extension else contextlib.nullcontext():
        wanted = train()
    assert_equal(guard()(train)(), wanted)


def test_quiet_on_a_write_that_no_backward_needs(extension):
    x = torch.ones(2, requires_grad=True)
    with diagnose():
        unused = x.exp()
        unused += 1
        x.sin().sum().backward()
    assert_same(x.grad, torch.ones(2).cos())


@pytest.mark.parametrize("guard", [diagnose, safe_ops.protect])
def test_quiet_on_what_our_ops_cure(extension, guard):
    x = torch.randn(3, 9, requires_grad=True)

    def gradient():
        y = safe_ops.scatter_onehot(x.softmax(1), inplace=True)
        y = (y - 0.1).tanh().relu_()
        return torch.autograd.grad(y.mul_(x.detach()).sum(), x)

    with safe_ops.patch():
        assert_same(guard(gradient)(), gradient())


def test_tensor_saved_before_the_block_keeps_stocks_error(extension):
    y = torch.ones(2, requires_grad=True).exp()
    with diagnose():
        torch._foreach_add_([y.detach()], 1)
    with pytest.raises(RuntimeError, match="is at version 1"):
        y.sum().backward()
