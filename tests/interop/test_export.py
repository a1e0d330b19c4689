"""Captured graphs hold stock ops only, and load where this package cannot be imported."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import safe_ops

from ..harness import TORCHSCRIPT, forked
from .networks import EveryOp, Network, images

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def _export(strict):
    def capture(model, x, path):
        program = torch.export.export(model, (x,), strict=strict)
        torch.export.save(program, path)
        return program.run_decompositions().module()

    return capture


def _saved(convert, save):
    def capture(model, x, path):
        save(captured := convert(model, x), path)
        return captured

    return capture


CAPTURES = {
    "export.pt2": _export(strict=False),
    "strict.pt2": _export(strict=True),
    "traced.fx": _saved(lambda model, x: torch.fx.symbolic_trace(model), torch.save),
    "script.jit": _saved(lambda model, x: TORCHSCRIPT.script(model), TORCHSCRIPT.save),
    "trace.jit": _saved(TORCHSCRIPT.trace, TORCHSCRIPT.save),
}
LOADER = """
    import pathlib, sys, torch
    sys.modules["safe_ops"] = None
    x, wanted = torch.load("data")
    loaders = {
        ".pt2": lambda path: torch.export.load(path).module(),
        ".fx": lambda path: torch.load(path, weights_only=False),
        ".jit": torch.jit._serialization.load,
    }
    for name in sys.argv[1:]:
        torch.testing.assert_close(loaders[pathlib.Path(name).suffix](name)(x), wanted)
"""


def check_captures(model, folder):
    x = images()
    wanted = model(x)
    torch.save((x, wanted), folder / "data")
    for name, capture in CAPTURES.items():
        captured = capture(model, images(), str(folder / name))
        assert_close(captured(x), wanted)
        assert "safe_ops::" not in str(getattr(captured, "inlined_graph", ""))
        assert "ops.safe_ops" not in captured.code
    forked(*CAPTURES, code=LOADER, cwd=folder)


@pytest.mark.parametrize("extension", ["cpp"], indirect=True)
def test_network(pair, tmp_path):
    def run(model):
        if isinstance(model.relu, safe_ops.SafeReLU) or safe_ops.is_patched():
            check_captures(model, tmp_path)
        return model(torch.ones(1, 3, 6, 6))

    assert_close(*pair(run, overwrite=False))


def test_every_op(extension, tmp_path):
    check_captures(EveryOp(), tmp_path)


def test_fx_keeps_a_converted_models_keys_mode_and_hooks():
    model, calls = safe_ops.convert(nn.Sequential(Network()).train()), []
    model[0].norm.register_forward_hook(lambda _, inputs, out: calls.append(1) or out + 1)
    traced, x = torch.fx.symbolic_trace(model), images()
    assert set(traced.state_dict()) == set(model.state_dict())
    assert isinstance(model[0].relu, safe_ops.SafeReLU)
    assert_close(traced.eval()(x), model.eval()(x))


def test_make_fx_and_fake_tensors_see_stock_ops(extension):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    x = images().requires_grad_()
    with safe_ops.patch(ops="all"):
        assert "safe_ops" not in make_fx(EveryOp())(x).code
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert safe_ops.relu(x).shape == x.shape


@pytest.mark.parametrize("name", CAPTURES)
def test_hard_onehot_passes_the_gradient_of_infinite_logits(name, tmp_path):
    layer = nn.Sequential(safe_ops.SafeScatterOneHot(hard=True))
    x = torch.tensor([[0, -torch.inf, 1, 3e38], [torch.inf, 0, -1e-45, 1]], requires_grad=True)
    out = CAPTURES[name](layer, torch.randn(2, 4), str(tmp_path / name))(x)
    weights = torch.arange(1.0, 9).view(2, 4)
    assert torch.equal(out, layer(x)) and torch.equal(
        torch.autograd.grad(out, x, weights)[0], weights
    )


def test_traced_onehot_layer_takes_an_index_or_none():
    layer, x = safe_ops.SafeScatterOneHot(), torch.tensor([[0.5, 0.25]])
    for index in ([], [torch.tensor([1])]):
        assert torch.equal(torch.fx.symbolic_trace(layer)(x, *index), layer(x, *index))
