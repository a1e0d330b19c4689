"""Models that we did not write train exactly as they do in stock."""

import contextlib
import copy
import functools

import lightning
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers

import safe_ops

from ..harness import STOCK_ERROR, assert_equal, measure

CONTEXTS = {
    "convert": contextlib.nullcontext,
    "patch": safe_ops.patch,
    "patch_all": lambda: safe_ops.patch(ops="all"),
    "protect": lambda: safe_ops.protect(parameters="raise"),
    "diagnose": safe_ops.diagnose,
}


def classify(model):
    return F.cross_entropy(model(torch.randn(2, 3, 64, 64)), torch.tensor([1, 2]))


def translate(model):
    return model(input_ids=torch.randint(2, 999, (2, 8)), labels=torch.randint(2, 999, (2, 6))).loss


def tiny_vit():
    model = torchvision.models.VisionTransformer(64, 16, 2, 2, 32, 64, dropout=0.1)
    torch.nn.init.normal_(model.heads.head.weight)
    return model


TORCHVISION = [
    "resnet18",
    "squeezenet1_1",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "densenet121",
    "efficientnet_b0",
]
MODELS = {
    **{
        name: (functools.partial(torchvision.models.get_model, name), classify)
        for name in TORCHVISION
    },
    "vit": (tiny_vit, classify),
    "timm_resnet18": (lambda: timm.create_model("resnet18.a1_in1k", pretrained=True), classify),
    "t5_small": (
        lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
        translate,
    ),
}


def train(model, loss_of):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
    return (losses, [parameter.grad for parameter in model.parameters()], list(model.buffers()))


def bytes_kept(model, x):
    return measure(model, (x,), {}).kept


@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_over_three_steps(name):
    make, loss_of = MODELS[name]
    stock = make()
    wanted = train(copy.deepcopy(stock), loss_of)
    for way, context in CONTEXTS.items():
        model = copy.deepcopy(stock)
        with context():
            got = train(safe_ops.convert(model) if way == "convert" else model, loss_of)
        assert_equal(got, wanted, msg=lambda m, way=way: f"{way}: {m}")


@pytest.mark.parametrize(
    ("name", "frozen", "share"),
    [
        ("vgg16", False, 0.55),
        ("squeezenet1_1", False, 0.35),
        ("mobilenet_v2", False, 0.71),
        ("resnet18", False, 0.81),
        ("resnet50", True, 0.02),
    ],
)
def test_bytes_kept_after_convert(name, frozen, share):
    model = torchvision.models.get_model(name).requires_grad_(not frozen).train(not frozen)
    x = torch.randn(2, 3, 224, 224, requires_grad=frozen)
    stock = bytes_kept(model, x).total()
    assert bytes_kept(safe_ops.convert(model), x).total() <= share * stock


def test_whole_patch_reaches_timms_functional_batch_norm():
    model = timm.create_model("efficientnet_lite0").requires_grad_(False).eval()
    x = torch.randn(2, 3, 64, 64, requires_grad=True)
    converted = bytes_kept(safe_ops.convert(model), x).total()
    with safe_ops.patch(ops="all"):
        assert bytes_kept(model, x).total() < converted / 10


class Residual(lightning.LightningModule):
    def __init__(self, overwrite):
        super().__init__()
        self.overwrite = overwrite
        self.layer, self.relu = torch.nn.Linear(4, 4), torch.nn.ReLU()

    def training_step(self, x):
        out = self.relu(self.layer(x))
        return (out.add_(x) if self.overwrite else out + x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(overwrite, prepare=lambda model: model):
    torch.manual_seed(0)
    model = prepare(Residual(overwrite))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(16, 4), 4))
    return model.state_dict()


@pytest.mark.filterwarnings("ignore")
def test_lightning_loop():
    wanted = fit(overwrite=False)
    with pytest.raises(RuntimeError, match=STOCK_ERROR):
        fit(overwrite=True)
    assert_equal(fit(True, safe_ops.convert), wanted)
    for way in ("patch", "patch_all", "protect", "diagnose"):
        with CONTEXTS[way]():
            assert_equal(fit(overwrite=way != "diagnose"), wanted)
    with pytest.raises(safe_ops.InplaceError, match=r"out\.add_"), safe_ops.diagnose():
        fit(overwrite=True)
