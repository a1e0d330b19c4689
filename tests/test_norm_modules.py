"""SafeBatchNormAct2d and its relatives hold stock layers, which other tools may replace."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import safe_ops
from safe_ops import SafeBatchNormAct2d

from .harness import ROOT, needs_extension


@pytest.fixture
def model():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), SafeBatchNormAct2d(4, activation="leaky_relu"))
    model(torch.randn(8, 3, 2, 2))
    return model.eval()


def fold(model):
    model[0], model[1].norm = nn.utils.fuse_conv_bn_eval(model[0], model[1].norm), nn.Identity()
    return model


@pytest.mark.parametrize("tool", [nn.SyncBatchNorm.convert_sync_batchnorm, fold, safe_ops.revert])
def test_tool_that_replaces_norms_leaves_the_activation(model, tool):
    x = torch.randn(4, 3, 2, 2)
    assert [type(m) for m in model.modules() if isinstance(m, nn.BatchNorm2d)] == [nn.BatchNorm2d]
    assert_close(tool(copy.deepcopy(model)).eval()(x), model(x))


@needs_extension
def test_runs_fused_only_while_nothing_would_miss_its_layers(model):
    x, seen = torch.randn(4, 3, 2, 2), []
    wanted = model(x)
    assert wanted.grad_fn.name() == "SafeBatchNormActBackward"
    for layer in model[1].children():
        with layer.register_forward_hook(lambda *_: seen.append(1)):
            assert_close(model(x), wanted)
    assert len(seen) == 2
    model[1].act = nn.Tanh()
    assert_close(model(x), model[1].norm(model[0](x)).tanh())


def test_changed_bound_of_its_relu6_is_heeded():
    layer, x = SafeBatchNormAct2d(3, activation="relu6"), torch.randn(4, 3, 2, 2)
    layer.act.max_val = 0.5
    assert_close(layer(x), layer.norm(x).clamp(0, 0.5))


def test_output_may_be_overwritten_after_the_norm_is_replaced():
    layer = SafeBatchNormAct2d(3)
    layer.norm, x = nn.Identity(), torch.randn(2, 3, 2, 2, requires_grad=True)
    assert_close(torch.autograd.grad(layer(x).add_(1).sum(), x)[0], (x > 0).float())


def test_revert_leaves_nothing_of_ours_unless_a_residual_needs_it(model):
    state = model.state_dict()
    assert b"safe_ops" not in pickle.dumps(safe_ops.revert(model))
    model.load_state_dict(state)
    layer, (x, residual) = SafeBatchNormAct2d(3), torch.randn(2, 2, 3, 2, 2)
    wanted = layer(x, residual)
    got = safe_ops.revert(layer)(x, residual)
    assert_close(got, wanted)
    assert got.grad_fn.name() == "ReluBackward0"


def test_loads_a_stock_models_state_dict_and_still_reports_bad_keys(model):
    stock = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    state = stock.state_dict()
    model.load_state_dict(state)
    assert_close(list(model.state_dict().values()), list(state.values()))
    del state["1.bias"]
    assert model.load_state_dict(state, strict=False) == (["1.norm.bias"], [])


def test_setting_of_the_norm_is_not_lost_in_silence(model):
    with pytest.raises(AttributeError, match=r"\.norm instead"):
        model[1].momentum = 0.01


@pytest.mark.parametrize("version", [4, 5])
def test_stored_layer_opens(version):
    stored = torch.load(ROOT / f"tests/stored/modules-v{version}.pt", weights_only=False)
    layer = stored["norm"].eval()
    assert type(layer.norm) is nn.BatchNorm2d
    for twin in (layer, pickle.loads(pickle.dumps(layer))):
        assert_close(twin(stored["input"]), stored["output"])
