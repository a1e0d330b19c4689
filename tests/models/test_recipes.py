"""The samples of docs/trainers.md run. Those that train do so as without us, and keep less."""

import contextlib

import pytest
import torch

import safe_ops
from safe_ops._memory.allocations import live_and_peak

from ..harness import ROOT, assert_equal
from ..test_docs import NEEDS_LIBRARIES, blocks

pytestmark = pytest.mark.filterwarnings("ignore")
RECIPES = blocks(ROOT / "docs" / NEEDS_LIBRARIES, "python")


@pytest.mark.parametrize(
    "recipe", RECIPES[:4], ids=["transformers", "trl", "diffusers", "lightning"]
)
def test_recipe(recipe, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "safe_ops")

    def run():
        torch.manual_seed(0)
        scope = {"__name__": "recipe"}
        return live_and_peak(lambda: exec(recipe, scope))[1], scope["model"].state_dict()

    safe_ops.recompute().start().stop()
    peak, weights = run()
    monkeypatch.setattr(safe_ops, "recompute", lambda f=None: f or contextlib.nullcontext())
    stocks_peak, stocks_weights = run()
    assert_equal(weights, stocks_weights)
    assert peak < 0.8 * stocks_peak
    assert ("Fused" in caplog.text) == ("backend=" in recipe)


def test_inference_recipe_leaves_no_norm_and_no_op_of_ours():
    (recipe,) = RECIPES[4:]
    exec(recipe, scope := {})
    graph = str(scope["exported"].graph)
    assert "conv2d" in graph and "norm" not in graph and "safe_ops" not in graph
