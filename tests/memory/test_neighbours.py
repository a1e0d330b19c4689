"""Lean layers, through convert() and through patch(ops="all")."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import safe_ops

from ..harness import DEVICE, STOCK_ERROR, assert_same, saved_bytes


def frozen(layer, bias=False):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    layer.requires_grad_(False).bias.requires_grad_(bias)
    return layer.eval()


LAYERS = {
    "max_pool1d": (lambda: nn.MaxPool1d(3, 2, 1), 1),
    "max_pool2d": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), 2),
    "avg_pool1d": (lambda: nn.AvgPool1d(2), 1),
    "avg_pool2d": (lambda: nn.AvgPool2d(3, 2, 1, True, False), 2),
    "avg_pool3d": (lambda: nn.AvgPool3d(2), 3),
    "adaptive_avg_pool2d": (lambda: nn.AdaptiveAvgPool2d(3), 2),
    "adaptive_avg_pool3d": (lambda: nn.AdaptiveAvgPool3d(2), 3),
    "reflection_pad1d": (lambda: nn.ReflectionPad1d(2), 1),
    "reflection_pad2d": (lambda: nn.ReflectionPad2d((1, 2, 0, 3)), 2),
    "conv1d": (lambda: frozen(nn.Conv1d(4, 2, 3, dilation=2)), 1),
    "conv2d": (lambda: frozen(nn.Conv2d(4, 2, 3, 2, 1, groups=2), bias=True), 2),
    "conv2d_same": (lambda: frozen(nn.Conv2d(4, 2, 2, padding="same")), 2),
    "conv2d_reflect": (lambda: frozen(nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")), 2),
    "conv3d": (lambda: frozen(nn.Conv3d(4, 2, 2)), 3),
    "conv_transpose2d": (lambda: frozen(nn.ConvTranspose2d(4, 2, 3, 2)), 2),
    "batch_norm1d": (lambda: frozen(nn.BatchNorm1d(4)), 1),
    "batch_norm2d": (lambda: frozen(nn.BatchNorm2d(4), bias=True), 2),
    "dropout": (lambda: nn.Dropout(0.2), 2),
    "relu6": (lambda: nn.ReLU6(), 2),
    "threshold": (lambda: nn.Threshold(0.5, 2), 2),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(params=["convert", "patch"])
def lean(request, backend):
    """A context that gives the lean form of a layer."""

    @contextlib.contextmanager
    def context(layer):
        if request.param == "convert":
            yield safe_ops.convert(copy.deepcopy(layer))
        else:
            with safe_ops.patch(ops="all"):
                yield copy.deepcopy(layer)

    return context


@pytest.fixture
def poisoned_stand_ins(monkeypatch):
    """Unwritten memory holds NaN, so that a backward that read it would show."""
    empty = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: empty(*a, **k).fill_(torch.nan))


def sample(name):
    make, dims = LAYERS[name]
    return make(), torch.randn(2, 4, *[(96,), (9, 11), (4, 5, 6)][dims - 1]).round()


def is_stocks(name):
    """A GPU's dropout is as lean as ours, and only the extension has max pooling."""
    is_native = safe_ops.active_backend(DEVICE) in ("cpp", "cuda")
    return (name, DEVICE) == ("dropout", "cuda") or (name.startswith("max_pool") and not is_native)


def derivatives(layer, x, overwrite):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    inputs = [x, *(p for p in layer.parameters() if p.requires_grad)]
    hidden = x * 1
    out = layer(hidden)
    if overwrite:
        hidden.detach().fill_(7)
    scale = torch.randint_like(out, 1, 4).requires_grad_()
    first = torch.autograd.grad(out, inputs, scale, create_graph=True)
    second = torch.autograd.grad(first[0].square().sum(), [scale, *inputs], allow_unused=True)
    return out, first, second


@each_layer
@pytest.mark.filterwarnings("ignore:Using padding")
def test_values_and_two_derivatives_equal_stocks(lean, poisoned_stand_ins, name):
    layer, x = sample(name)
    overwrite = not is_stocks(name)
    inputs = [x, x.transpose(0, -1).contiguous().transpose(0, -1)]
    if x.dim() == 4:
        inputs.append(x.to(memory_format=torch.channels_last))
    if "batch_norm" not in name:
        inputs.append(x[0])
    for x in inputs:
        wanted = derivatives(layer, x, overwrite=False)
        with lean(layer) as ours:
            got = derivatives(ours, x, overwrite)
        if DEVICE == "cuda":  # cuDNN and atomic sums vary from run to run.
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
        else:
            assert_same(got, wanted)
        assert got[1][0].is_contiguous() == wanted[1][0].is_contiguous()


@each_layer
@pytest.mark.filterwarnings("ignore:Using padding")
def test_keeps_at_most_a_few_bits_per_element(lean, name):
    if is_stocks(name):
        pytest.skip("stock's op runs")
    layer, x = sample(name)
    state = sum(tensor.nbytes for tensor in layer.state_dict().values())
    with lean(layer) as ours:
        assert saved_bytes(lambda: ours(x.requires_grad_()))[1] - state <= x.numel() / 4 + 8


@pytest.mark.parametrize("name", ["conv2d", "batch_norm2d", "reflection_pad2d", "max_pool2d"])
def test_under_autocast(lean, name):
    layer, x = sample(name)
    x.requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        wanted = layer(x.bfloat16())
        with lean(layer) as ours:
            got = ours(x.bfloat16())
    assert_same(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))


@pytest.mark.parametrize("name", ["conv2d", "batch_norm2d"])
@pytest.mark.parametrize(
    "change", [lambda m: m.requires_grad_(), lambda m: m.train()], ids=["unfrozen", "training"]
)
def test_decides_on_each_call(lean, poisoned_stand_ins, name, change):
    layer, x = sample(name)
    with lean(layer) as ours:
        ours(x.clone().requires_grad_())
        got = derivatives(change(ours), x, overwrite=False)
    torch.testing.assert_close(got, derivatives(change(layer), x, overwrite=False))


@pytest.mark.parametrize("name", ["conv2d", "batch_norm2d"])
def test_overwritten_frozen_weight_is_an_error_or_protected(lean, name):
    layer, x = sample(name)
    (wanted,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    with lean(layer) as ours:
        plain = ours(x).sum()
        with safe_ops.protect(parameters="allow"):
            protected = ours(x).sum()
    ours.weight.mul_(2)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        plain.backward()
    torch.testing.assert_close(torch.autograd.grad(protected, x)[0], wanted)


@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d(20), nn.MaxPool1d(2, 0), nn.AvgPool2d(20), nn.ReflectionPad2d(20)],
    ids=str,
)
def test_bad_argument_gets_stocks_error(lean, layer):
    x = torch.randn(2, 5, 5, requires_grad=True)
    with pytest.raises(RuntimeError) as stock:
        layer(x)
    with lean(layer) as ours, pytest.raises(RuntimeError) as error:
        ours(x)
    assert str(error.value) == str(stock.value)


def test_indices_are_still_returned(lean):
    layer, x = (nn.MaxPool2d(2, return_indices=True), torch.randn(1, 2, 4, 4, requires_grad=True))
    wanted = layer(x)
    with lean(layer) as ours:
        assert_same(ours(x), wanted)
