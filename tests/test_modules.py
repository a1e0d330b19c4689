import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import safe_ops

from .harness import assert_same, values
from .table import OPS

# Stock refuses a negative slope in place.
MIRRORS = [op.module for op in OPS if op.module and "negative" not in op.name]
MIRRORS.append(("Threshold", (0.5, 3)))


@pytest.mark.parametrize(("name", "arguments"), MIRRORS)
@pytest.mark.parametrize("inplace", [False, True])
def test_mirrors_its_stock_class(backend, name, arguments, inplace):
    stock = getattr(nn, name)(*arguments, inplace)
    ours = getattr(safe_ops, f"Safe{name}")(*arguments, inplace)
    assert isinstance(ours, type(stock)) and repr(ours) == f"Safe{stock!r}"
    x = values(5, 9, edges=False).requires_grad_()
    results = []
    for module in (stock, ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.manual_seed(1)
        hidden = x.clone()
        out = module(hidden)
        assert (out is hidden) == inplace
        total = (out + 1 if module is stock else out.add_(1)).square().sum()
        results.append((total, torch.autograd.grad(total, x)))
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.parametrize("name", sorted({name for name, _ in MIRRORS}))
def test_has_the_signature_of_its_stock_class(name):
    ours, stocks = getattr(safe_ops, f"Safe{name}"), getattr(nn, name)
    assert inspect.signature(ours).parameters == inspect.signature(stocks).parameters


def test_options_of_our_own_are_passed_on(backend):
    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    assert safe_ops.SafeScatterOneHot(0, hard=True)(x).tolist() == [[0, 0], [1, 1]]
    assert safe_ops.SafeScatterOneHot(inplace=True)(x, torch.tensor([1, 0])) is x
    assert safe_ops.SafeMaskedZero(inplace=True)(x, x > 2) is x
    assert x.tolist() == [[1, 1], [1, 0]]
    assert repr(safe_ops.SafeScatterOneHot(1, hard=True)) == "SafeScatterOneHot(dim=1, hard=True)"


def test_modules_stored_by_the_first_release_still_open():
    """The file holds every Safe class, each with an input and its output. Never remake it."""
    stored = torch.load(Path(__file__).parent / "stored" / "modules-v1.pt", weights_only=False)
    assert len(stored) == 28
    for module, state, inputs, output in stored:
        module.load_state_dict(state)
        assert vars(module).get("_safe_ops_converted") or repr(module).startswith("Safe")
        torch.testing.assert_close(module(*inputs), output)
    reverted = [safe_ops.revert(module) for module, *_ in stored]
    assert sum(repr(module).startswith("Safe") for module in reverted) == 8
