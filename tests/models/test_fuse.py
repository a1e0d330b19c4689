"""fuse() on models that others wrote."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision

import safe_ops
from safe_ops._autograd import graph

from ..harness import TORCHSCRIPT

# With each model, how many norms run fused. In the RegNets some residuals are out of reach.
MODELS = {
    "torchvision/resnet18": 17,
    "torchvision/mobilenet_v2": 35,
    "torchvision/mobilenet_v3_small": 23,
    "torchvision/efficientnet_b0": 33,
    "torchvision/densenet121": 121,
    "torchvision/regnet_x_400mf": 63,
    "timm/resnet26": 25,
    "timm/efficientnet_lite0": 33,
    "timm/regnetx_002": 27,
}


def create(label):
    library, name = label.split("/")
    return (timm.create_model if library == "timm" else torchvision.models.get_model)(name)


@pytest.mark.parametrize("label", MODELS)
def test_fused_model_has_stocks_gradients_and_statistics(label):
    stock, x = create(label).double(), torch.randn(3, 3, 40, 40, dtype=torch.float64)
    fused, found = pickle.loads(pickle.dumps(safe_ops.fuse(copy.deepcopy(stock)))), []
    for model in (stock, fused):
        torch.manual_seed(0)
        loss = model(x).square().mean()
        names = [node.name() for node in graph.walk([loss.grad_fn], set())]
        found.append((loss, torch.autograd.grad(loss, model.parameters()), model.state_dict()))
    assert names.count("SafeBatchNormActBackward") == MODELS[label]
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_timms_norm_shows_its_hooks_a_tensor_and_can_be_scripted():
    norm, x, seen = safe_ops.fuse(timm.layers.BatchNormAct2d(3)), torch.randn(2, 3, 4, 4), []
    assert norm(x).grad_fn.name() == "SafeBatchNormActBackward"
    torch.testing.assert_close(TORCHSCRIPT.script(norm)(x), norm(x))
    for register in (
        norm.drop.register_forward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda _, inputs, out: seen.append(type(inputs[0]))):
            norm(x)
    assert seen == [torch.Tensor] * 4
