"""A Safe module is its namesake to every library, and ours may be assigned to stock's names."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.ao.quantization import fuse_modules

import safe_ops
from safe_ops import SafeReLU

from .harness import BACKENDS, forked

ARGUMENTS = {"ReLU": (), "LeakyReLU": (), "Hardtanh": (), "ReLU6": (), "Dropout": ()}
ARGUMENTS["Threshold"] = (0, 1)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_has_stocks_type_and_is_still_known(name):
    safe, stock = getattr(safe_ops, f"Safe{name}"), getattr(nn, name)
    made = safe(*ARGUMENTS[name])
    for layer in (made, copy.deepcopy(made), pickle.loads(pickle.dumps(made))):
        safe_ops.revert(safe_ops.convert(layer))
        assert type(layer) is stock and isinstance(layer, safe)
        assert repr(layer) == f"Safe{stock(*ARGUMENTS[name])!r}"
        assert layer(torch.ones(2, requires_grad=True)).grad_fn.name() == "SafeMaskBackward"
    assert not isinstance(stock(*ARGUMENTS[name]), safe) and not issubclass(stock, safe)


def test_users_subclass_is_a_class_of_its_own():
    class Doubled(SafeReLU):
        def forward(self, input):
            return super().forward(input).mul_(2)

    layer, x = copy.deepcopy(Doubled()), torch.ones(2, requires_grad=True)
    layer(x).sum().backward()
    assert type(layer) is Doubled and isinstance(layer, SafeReLU) and repr(layer) == "Doubled()"
    assert x.grad.tolist() == [2, 2] and Doubled not in {nn.ReLU, SafeReLU}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fx_and_quantisation_see_a_relu():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), SafeReLU()).eval()
    assert [node.op for node in torch.fx.symbolic_trace(model).graph.nodes][2] == "call_module"
    assert type(fuse_modules(model, ["0", "1"])[0]).__name__ == "ConvReLU2d"


def test_assigned_class_still_stands_for_every_relu(monkeypatch):
    earlier, table = nn.ReLU(), {nn.ReLU: "imported before"}
    monkeypatch.setattr(nn, "ReLU", SafeReLU)
    for layer in (earlier, nn.ReLU()):
        assert isinstance(layer, nn.ReLU) and issubclass(type(layer), nn.ReLU)
        assert type(layer) in table and type(layer) in {nn.ReLU: "imported after"}
    nn.ReLU(inplace=True)(torch.ones(2, requires_grad=True) * 1).add_(1).sum().backward()
    assert isinstance(safe_ops.convert(earlier), SafeReLU)


def test_functions_may_be_assigned_to_stocks_names():
    code = """
        import faulthandler, torch, torch.nn.functional as F, safe_ops
        from torch import nn
        faulthandler.dump_traceback_later(300, exit=True)
        class Subclass(torch.Tensor):
            pass
        layers = [nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(), nn.Hardtanh(), nn.ReLU6()]
        layers += [nn.Threshold(0, 1), nn.Dropout().eval(), nn.Dropout(1.0), torch.Tensor.relu]
        x = torch.linspace(-7, 7, 8)

        def results():
            inputs = x, x.clone().requires_grad_(), x.as_subclass(Subclass)
            outs = [layer(t * 1) for layer in layers for t in inputs]
            return [*outs, F.relu(x.long()), *(torch.vmap(f)(x * 1) for f in layers[:7])]

        wanted = results()
        torch.relu = torch.Tensor.relu = safe_ops.relu
        for name in ("relu", "leaky_relu", "hardtanh", "relu6", "threshold", "dropout"):
            setattr(F, name, getattr(safe_ops, name))
        for _ in range(2):
            assert all(map(torch.equal, results(), wanted))
            torch.relu(x.clone().requires_grad_()).add_(1).sum().backward()
            safe_ops.relu_max_pool2d(x.view(1, 2, 4).requires_grad_(), 2).sum().backward()
            safe_ops.patch(ops="all")
    """
    for name in {BACKENDS[0], "torch"}:
        forked(code=code, SAFE_OPS_BACKEND=name)
