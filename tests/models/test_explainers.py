"""Tools that hook torchvision's unedited models, and trainers that hide the step."""

import copy

import accelerate
import lightning
import pytest
import torch
import torchvision
from opacus import GradSampleModule
from torch import nn

from safe_ops import InplaceError, diagnose, protect

FORBIDDEN = "is a view and is being modified inplace"


def network(name):
    if name == "vgg11":
        model = torchvision.models.vgg11(num_classes=3)
        model.avgpool, model.classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 3)
        return model
    # Opacus takes no batch norm.
    return torchvision.models.resnet18(
        num_classes=3, norm_layer=lambda width: nn.GroupNorm(4, width)
    )


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", ["resnet18", "vgg11"])
def test_opacus_gives_each_samples_own_gradient(extension, name):
    model, x = network(name), torch.randn(2, 3, 32, 32)
    private = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    with pytest.raises(RuntimeError, match=FORBIDDEN):
        GradSampleModule(copy.deepcopy(model))(x)
    with protect():
        private(x).square().sum().backward()
    for sample in range(2):
        wanted = torch.autograd.grad(model(x[sample, None]).square().sum(), model.parameters())
        got = tuple(p.grad_sample[sample] for p in private.parameters())
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("resnet18", "layer4.1.bn2"),
        ("resnet18", "layer4.1.relu"),
        ("vgg11", "features.18"),
        ("vgg11", "features.19"),
    ],
)
def test_grad_cam(extension, name, layer):
    model = torchvision.models.get_model(name).eval() if name == "resnet18" else network(name)
    x, seen = torch.randn(1, 3, 64, 64), {}
    target = model.get_submodule(layer)

    def tap(module, args, out):
        seen["maps"] = out.detach().clone()
        out.register_hook(lambda grad: seen.setdefault("grad", grad))

    with target.register_forward_hook(tap):
        model(x)[0, 1].backward()
    wanted, seen = seen, {}
    target.register_forward_hook(lambda m, args, out: seen.update(maps=out))
    target.register_full_backward_hook(
        lambda m, into, out: seen.setdefault("grad", out[0]) is None or None
    )
    with pytest.raises(InplaceError, match=FORBIDDEN) as error, diagnose():
        model(x)
    assert error.value.kind == "hooked_output"
    with protect():
        model(x)[0, 1].backward()
    torch.testing.assert_close(seen, wanted)


def test_accelerate_shows_the_users_lines():
    accelerator, model = (
        accelerate.Accelerator(cpu=True),
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)),
    )
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    with (
        pytest.raises(InplaceError, match=r"\(in accelerate.optimizer\.py:\d+\)") as error,
        diagnose(),
    ):
        loss = model(torch.ones(2)).sum()
        accelerator.backward(loss, retain_graph=True)
        optimizer.step()
        accelerator.backward(loss)
    assert (error.value.written_at.line, error.value.name) == ("optimizer.step()", "1.weight")


def test_lightning_shows_the_users_lines():
    class Twice(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))

        def training_step(self, batch):
            loss = self.net(batch).sum()
            self.manual_backward(loss, retain_graph=True)
            self.optimizers().step()
            self.manual_backward(loss)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with pytest.raises(InplaceError, match=r"\(in lightning") as error, diagnose():
        lightning.Trainer(max_steps=1, accelerator="cpu", **quiet).fit(
            Twice(), torch.utils.data.DataLoader(torch.ones(1, 2))
        )
    assert error.value.written_at.line == "self.optimizers().step()"
    assert error.value.saved_at.line == "loss = self.net(batch).sum()"
