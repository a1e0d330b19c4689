"""A converted layer is still stock's to everybody who looks, and its copies are their own."""

import copy
import weakref
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safe_ops
from safe_ops import SafeReLU, convert, revert

from ..harness import assert_same, forked, saved_bytes

STORED = Path(__file__).parent.parent / "stored"


def network():
    return nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.ReLU(), nn.MaxPool2d(1))


def test_types_and_traced_names_stay():
    def looks(model):
        nodes = torch.fx.symbolic_trace(model).graph.nodes
        return [type(layer) for layer in model], [(n.name, n.op) for n in nodes], repr(model)

    assert looks(convert(network())) == looks(network())


def test_converted_layer_is_an_instance_of_its_safe_class_alone():
    class Mine(SafeReLU):
        pass

    layer = convert(nn.ReLU())
    assert isinstance(layer, SafeReLU)
    assert not isinstance(layer, (Mine, safe_ops.SafeLeakyReLU))
    assert not isinstance(nn.ReLU(), SafeReLU) and not isinstance(revert(layer), SafeReLU)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, nn.Module._replicate_for_data_parallel]
)
def test_copy_runs_lean_with_its_own_weights(duplicate):
    original = convert(nn.Conv2d(1, 1, 1, bias=False).requires_grad_(False))
    twin, x = duplicate(original), torch.ones(1, 1, 9, 9, requires_grad=True)
    twin._parameters = {}
    twin.weight, twin.bias = torch.full((1, 1, 1, 1), 3.0), None
    out, kept = saved_bytes(lambda: twin(x))
    assert_same(out, 3 * x)
    assert kept == 4


def test_unconverted_layers_and_classes_are_left_as_they_were(no_collector):
    before = [dict(vars(cls)) for cls in (nn.Hardtanh, nn.ReLU6, nn.LeakyReLU)]
    model = convert(nn.Sequential(nn.Hardtanh(), nn.ReLU6(), nn.LeakyReLU()))
    x = torch.ones(800, requires_grad=True)
    assert saved_bytes(lambda: nn.ReLU6()(x))[1] == 3200
    safe_ops.patch()
    watched = weakref.ref(model[0])
    del model
    assert watched() is None
    safe_ops.unpatch()
    assert [dict(vars(cls)) for cls in (nn.Hardtanh, nn.ReLU6, nn.LeakyReLU)] == before


def test_layers_stored_in_format_2_open_lean_in_a_new_process_and_as_stock_without_us():
    """The file holds every converted class, each with an input and its output. Never remake it."""
    code = """
        import sys, torch
        if sys.argv[2] == "absent":
            sys.modules["safe_ops"] = None
        stored = torch.load(sys.argv[1], weights_only=False)
        for module, state, inputs, output in stored:
            module.load_state_dict(state)
            assert type(module).__module__.startswith("torch.nn")
            torch.testing.assert_close(module(*inputs), output)
        y = stored[0][0](torch.ones(2, requires_grad=True))
        print(len(stored), y.grad_fn.name())
    """
    runs = [forked(STORED / "modules-v2.pt", we, code=code).stdout for we in ("here", "absent")]
    assert runs == ["26 SafeMaskBackward\n", "26 ReluBackward0\n"]


def test_chosen_layers_stored_in_format_3_stay_chosen():
    """The file holds each Safe class that has a namesake. Never remake it."""
    stored = torch.load(STORED / "modules-v3.pt", weights_only=False)
    assert len(stored) == 6
    for module, state, inputs, output in stored:
        revert(module).load_state_dict(state)
        assert isinstance(module, getattr(safe_ops, f"Safe{type(module).__name__}"))
        assert repr(module).startswith("Safe")
        assert_same(module(*inputs), output)


def test_layer_of_format_1_gets_its_type_back_as_it_loads():
    stored = torch.load(STORED / "modules-v1.pt", weights_only=False)
    migrated = [(module, inputs, output) for module, _, inputs, output in stored]
    assert sum(type(module).__module__.startswith("torch.nn") for module, *_ in migrated) == 26
    for module, inputs, output in migrated:
        torch.testing.assert_close(module(*inputs), output)


@pytest.mark.parametrize("way", ["method", "parametrization"])
def test_frozen_weight_with_a_trained_adapter_keeps_its_input(way):
    conv = nn.Conv2d(2, 2, 3).requires_grad_(False)
    delta, x = (
        torch.zeros_like(conv.weight, requires_grad=True),
        torch.randn(1, 2, 6, 6, requires_grad=True),
    )
    (wanted,) = torch.autograd.grad(F.conv2d(x, conv.weight + delta).sum(), delta)
    convert(conv)
    if way == "method":
        conv._conv_forward = lambda x, weight, bias: F.conv2d(x, weight + delta, bias)
    else:
        adapter = type("Adapter", (nn.Module,), {"forward": lambda _, weight: weight + delta})
        nn.utils.parametrize.register_parametrization(conv, "weight", adapter())
    assert_same(torch.autograd.grad(conv(x).sum(), delta)[0], wanted)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_weight_is_read_once(is_frozen):
    stock, x = (
        nn.Conv2d(4, 4, 3).requires_grad_(not is_frozen),
        torch.randn(1, 4, 5, 5, requires_grad=True),
    )
    outs = []
    for conv in (convert(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        outs.append(nn.utils.parametrizations.spectral_norm(conv)(x))
    assert_same(*outs)


NUMPY_LAYERS = [
    lambda n: nn.MaxPool2d(n(2), n(2), n(0), n(1)),
    lambda n: nn.MaxPool2d((n(2), n(3))),
    lambda n: nn.MaxPool1d(n(3), n(3)),
    lambda n: nn.Hardtanh(n(-1), n(1)),
    lambda n: nn.LeakyReLU(n(2)),
    lambda n: nn.Threshold(n(0), n(3)),
    lambda n: nn.Dropout(numpy.float32(n(1) / 4)),
    lambda n: safe_ops.SafeScatterOneHot(n(-1)),
]


@pytest.mark.parametrize("make", NUMPY_LAYERS, ids=lambda make: type(make(int)).__name__)
@pytest.mark.parametrize("number", [numpy.int64, numpy.int32])
def test_numpys_numbers_run_lean(extension, make, number):
    x, outs = torch.randn(2, 12, 12, requires_grad=True), []
    for layer in (make(int), convert(make(number))):
        torch.manual_seed(0)
        out, kept = saved_bytes(lambda layer=layer: layer(x))
        outs.append(out)
    assert_same(*outs)
    is_stocks = "MaxPool" in type(layer).__name__ and safe_ops.active_backend("cpu") == "torch"
    assert kept < x.numel() / 4 or is_stocks
