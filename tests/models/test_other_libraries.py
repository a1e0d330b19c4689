"""Libraries that look layers up by exact type see a converted model as it is."""

import copy

import pytest
import timm
import torch
import torchvision
from captum.attr import DeepLift
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from torch import nn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import safe_ops
from safe_ops import convert

pytestmark = pytest.mark.filterwarnings("ignore")


def network(norm):
    layers = nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
    return nn.Sequential(*layers)


def both(function, stock):
    return function(convert(copy.deepcopy(stock))), function(stock)


def test_opacus_refuses_batch_norm_and_gives_stocks_per_sample_gradients():
    assert not ModuleValidator.is_valid(convert(network(nn.BatchNorm2d(4))))
    x = torch.randn(5, 3, 8, 8)

    def per_sample(model):
        GradSampleModule(model)(x).square().sum().backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    assert_close(*both(per_sample, network(nn.GroupNorm(2, 4))))


def test_captums_deeplift_applies_its_rules():
    x, baseline = torch.randn(2, 5, 3, 8, 8)
    stock = network(nn.BatchNorm2d(4)).eval()
    assert_close(*both(lambda model: DeepLift(model).attribute(x, baseline, target=1), stock))


def test_torchvisions_feature_extractor_finds_its_nodes():
    stock, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    ours, theirs = both(get_graph_node_names, stock)
    assert ours == theirs
    nodes = ["layer1.0.relu_1", "maxpool"]
    assert_close(*both(lambda model: create_feature_extractor(model, nodes)(x), stock))


@pytest.mark.parametrize(
    "tool",
    [
        lambda model: timm.utils.freeze(model) or model,
        timm.layers.convert_sync_batchnorm,
        timm.layers.convert_splitbn_model,
    ],
)
def test_timms_tools_replace_the_norm_and_leave_the_activation(tool):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), safe_ops.SafeBatchNormAct2d(4)).eval()
    x = torch.randn(4, 3, 2, 2)
    wanted, model = model(x), tool(model).eval()
    assert type(model[1].norm) is not nn.BatchNorm2d
    torch.testing.assert_close(model(x), wanted)
