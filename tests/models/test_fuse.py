"""fuse() on models that others wrote."""

import copy
import pickle

import diffusers
import pytest
import timm
import torch
import torchvision

import safe_ops
from safe_ops._autograd import graph
from safe_ops._fusion import calls

from ..harness import TORCHSCRIPT

# With each model, how many norms its structure joins to an activation, and how many there are.
MODELS = {
    "torchvision/resnet18": (0, 20),
    "torchvision/mobilenet_v2": (35, 52),
    "torchvision/mobilenet_v3_small": (23, 34),
    "torchvision/efficientnet_b0": (33, 49),
    "torchvision/densenet121": (4, 121),
    "torchvision/regnet_x_400mf": (45, 71),
    "timm/resnet26": (0, 29),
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
    fused_count = sum(records.values())
    assert (fused_count, names.count("SafeBatchNormActBackward")) == MODELS[label]
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)


def unet():
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = diffusers.UNet2DModel(block_out_channels=(32, 64), layers_per_block=1, **blocks)
    return model, lambda model, x: model(x, 10).sample


def frozen_resnet():
    model = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for buffer in model.buffers():
        buffer.uniform_(0.5, 1)
    torchvision.models.detection._utils.overwrite_eps(model, 0.0)  # As pretrained detectors do.
    return model, lambda model, x: model(x)


def timms_group_norms():
    return timm.create_model("resnetv2_50d_gn", layers=[1, 1], channels=[128, 256]), lambda m, x: m(
        x
    )


@pytest.mark.parametrize(
    ("make", "count"), [(unet, 18), (frozen_resnet, 20), (timms_group_norms, 9)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_model_with_other_norms_has_stocks_gradients(make, count, layout):
    stock, call = make()
    stock, found = stock.to(torch.float64, memory_format=layout), []
    x = torch.randn(2, 3, 40, 40, dtype=torch.float64).contiguous(memory_format=layout)
    for model in (stock, pickle.loads(pickle.dumps(safe_ops.fuse(copy.deepcopy(stock))))):
        with calls.recording() as records:
            loss = call(model, x).square().mean()
        found.append((loss, torch.autograd.grad(loss, model.parameters())))
    assert len(records) == count
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("activation", [torch.nn.ReLU, torch.nn.SiLU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_frozen_norm_promotes_and_lets_its_input_and_buffers_be_overwritten(activation, dtype):
    stock = torch.nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3), activation())
    leaf, found = torch.randn(2, 3, 4, 4, dtype=dtype, requires_grad=True), []
    for model in (safe_ops.fuse(copy.deepcopy(stock)), stock):
        out = model(x := leaf * 1)
        for tensor in (x, *model.buffers()):  # DistributedDataParallel writes the buffers.
            tensor.add_(1)
        found.append((out, torch.autograd.grad(out.sum(), leaf)))
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["GroupNormAct", "FrozenBatchNorm2d"])
def test_other_libraries_norms_can_be_scripted(name):
    cls = getattr(timm.layers if name == "GroupNormAct" else torchvision.ops, name)
    norm, x = safe_ops.fuse(cls(32)), torch.randn(2, 32, 4, 4, requires_grad=True)
    assert norm(x).grad_fn.name().startswith("Safe")
    torch.testing.assert_close(TORCHSCRIPT.script(norm)(x), norm(x))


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
