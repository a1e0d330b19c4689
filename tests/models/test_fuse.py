"""fuse() on models that others wrote."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision

import safe_ops
from safe_ops._autograd import graph
from safe_ops._fusion import calls

from ..harness import TORCHSCRIPT

# With each model, how many norms feed an activation directly, and how many there are.
MODELS = {
    "torchvision/resnet18": (9, 20),
    "torchvision/mobilenet_v2": (35, 52),
    "torchvision/mobilenet_v3_small": (23, 34),
    "torchvision/efficientnet_b0": (33, 49),
    "torchvision/densenet121": (121, 121),
    "torchvision/regnet_x_400mf": (45, 71),
    "timm/resnet26": (17, 29),
    "timm/efficientnet_lite0": (33, 49),
    "timm/regnetx_002": (27, 44),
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
        with calls.recording() as records:
            loss = model(x).square().mean()
        names = [node.name() for node in graph.walk([loss.grad_fn], set())]
        found.append((loss, torch.autograd.grad(loss, model.parameters()), model.state_dict()))
    fused_count = sum(record.activated for record in records.values())
    assert (fused_count, names.count("SafeBatchNormActBackward")) == MODELS[label]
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
