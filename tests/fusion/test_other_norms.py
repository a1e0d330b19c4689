"""fuse() on group and instance norms. tests/models has the classes of other libraries."""

import copy
import functools

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops._fusion import calls
from safe_ops._memory.allocations import live_and_peak

from ..harness import DEVICE, ROOT, TORCHSCRIPT, needs_native_engine
from .test_fuse import _on_the_device, pytestmark  # noqa: F401
from .test_later_activations import gradients

NORMS = {
    "group": (lambda: nn.GroupNorm(2, 6), 2),
    "group without affine": (lambda: nn.GroupNorm(1, 6, affine=False), 1),
    "instance 1d": (lambda: nn.InstanceNorm1d(6), 1),
    "instance 2d": (lambda: nn.InstanceNorm2d(6, affine=True), 2),
    "instance 3d": (lambda: nn.InstanceNorm3d(6, affine=True), 3),
}
TANH = functools.partial(nn.GELU, "tanh")


class Called(nn.Sequential):
    """Its norm runs alone."""

    def forward(self, x):
        return self[1](self[0](x))


def compare(stock, x, fuses=True):
    """Outputs with their strides, gradients of two orders and the state are stock's."""
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    found = []
    with calls.recording() as records:
        for model in (safe_ops.fuse(copy.deepcopy(stock)), stock):
            out = model(leaf := x.clone().requires_grad_())
            once = gradients(out.contiguous(), model, leaf, retain_graph=True)
            penalty = gradients(out.contiguous(), model, leaf, create_graph=True)[0].square().sum()
            twice = gradients(penalty, model, leaf)
            found.append((out, out.stride(), once, twice, model.state_dict(), model))
        assert any(records.values()) == fuses
    torch.testing.assert_close(found[0][:-1], found[1][:-1], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.SiLU, nn.GELU, TANH, nn.Mish])
@pytest.mark.parametrize("container", [nn.Sequential, Called])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_runs_fused_with_stocks_results(name, activation, container, is_channels_last):
    make, dims = NORMS[name]
    x = torch.randn(3, *(7, 3, 2)[:dims], 6, dtype=torch.float64).movedim(-1, 1)
    fuses = container is nn.Sequential
    model = container(make(), activation()).double()
    compare(model, x if is_channels_last else x.contiguous(), fuses)


@pytest.mark.parametrize("training", [True, False])
def test_instance_norm_with_running_statistics_or_no_batch_stays_stocks(training):
    x = torch.randn(3, 3, 4, 5, dtype=torch.float64)
    tracking = nn.InstanceNorm2d(3, track_running_stats=True)
    compare(nn.Sequential(tracking, nn.ReLU()).double().train(training), x, False)
    compare(nn.Sequential(nn.InstanceNorm2d(3), nn.ReLU()).train(training), x[0], False)


def test_instance_norm_keeps_stocks_complaints():
    model = safe_ops.fuse(nn.Sequential(nn.InstanceNorm2d(3), nn.ReLU()))
    with pytest.warns(UserWarning, match="does not match num_features"):
        model(torch.randn(2, 6, 4, 4))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        model(torch.randn(2, 3, 1, 1))


def test_channels_last_input_of_an_instance_norm_may_be_overwritten_as_in_stock():
    class Overwriting(nn.Sequential):
        def forward(self, x):
            return (x := x * 1).add_(self[0](x))

    model = Overwriting(nn.Sequential(nn.InstanceNorm2d(3), nn.ReLU()))
    compare(model, torch.randn(2, 4, 5, 3, dtype=torch.float64).movedim(-1, 1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", NORMS)
def test_scripts_and_compiles(name):
    make, dims = NORMS[name]
    model, x = safe_ops.fuse(nn.Sequential(make(), nn.GELU())), torch.randn(2, 6, *[7] * dims)
    for captured in (TORCHSCRIPT.script(model), torch.compile(model, backend="eager")):
        torch.testing.assert_close(captured(x), model(x))


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(4, 16), lambda: nn.InstanceNorm2d(16)])
@pytest.mark.parametrize("activation", [nn.SiLU, nn.LeakyReLU])
@pytest.mark.parametrize("container", [nn.Sequential, Called])
@needs_native_engine
def test_adds_up_with_recompute(norm, activation, container):
    blocks = [(nn.Conv2d(16, 16, 1), container(norm(), activation())) for _ in range(6)]
    stock, x = nn.Sequential(*sum(blocks, ())), torch.randn(2, 16, 64, 64)

    def peak(model):
        loss = safe_ops.recompute(lambda: model(x).sum())
        return [live_and_peak(lambda: loss().backward(), DEVICE)[1] for _ in range(2)][1]

    # Where the activation is stock's nothing is gained, and our statistics are a little larger.
    statistics = 6 * 2 * 16 * 24 if (container, activation) == (Called, nn.SiLU) else 0
    assert peak(safe_ops.fuse(copy.deepcopy(stock))) <= peak(stock) + statistics


@pytest.mark.skipif(DEVICE != "cpu", reason="the stored model is on the CPU")
def test_model_stored_in_format_6_opens_fused():
    """Never remake the file."""
    stored = torch.load(ROOT / "tests/stored/modules-v6.pt", weights_only=False)
    (model := stored["fused"]).load_state_dict(stored["state"])
    with calls.recording() as records:
        torch.testing.assert_close(model(stored["input"]), stored["output"])
    assert list(records.values()) == [True] * 4
