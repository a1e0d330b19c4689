import itertools
import re
import runpy
import statistics

import pytest
import torch

import safe_ops

from .harness import ROOT, STOCK_ERROR

pytestmark = pytest.mark.slow

KINDS = {
    "activation_first_block": ("shared_input", "self.activation(x)"),
    "adversarial_vae": ("parameter", "adversary_optimizer.step()"),
    "discrete_vae": ("producer_output", "code.scatter_("),
    "factor_vae": ("parameter", "vae_optimizer.step()"),
    "gan": ("parameter", "discriminator_optimizer.step()"),
    "ppo": ("carried_graph", "optimizer.step()"),
}


@pytest.fixture
def run(capsys, monkeypatch):
    def output_of(name):
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        out = capsys.readouterr().out
        assert re.search(f"Stock PyTorch:.*({STOCK_ERROR}|modified inplace)", out, re.DOTALL)
        return out

    return output_of


@pytest.mark.parametrize("name", KINDS)
def test_example_fails_is_diagnosed_and_then_trains(run, name):
    out, (kind, line) = run(name), KINDS[name]
    assert f"Kind: {kind}" in out
    assert line in re.search(r"Overwritten at .*\n(.*)", out)[1]
    before, after = map(float, re.search(r"from (\S+) to (\S+)", out).groups())
    assert after < 0.85 * before


def test_demo_trains_on_the_native_kernels(run):
    out = run("demo")
    assert re.search(r"backend +cpp", out) and "Kind: activation_output" in out
    assert int(re.search(r"keeps (\d+)% of stock's bytes.\n$", out)[1]) < 65
    assert float(re.search(r"accuracy +([\d.]+)%", out)[1]) > 95


def test_ppo_names_the_line_to_detach(run):
    assert re.search(r"tensor made at .*\n +old_log_probabilities = choices", run("ppo"))


def test_grad_cam_is_diagnosed_and_then_draws_its_map(run):
    out = run("grad_cam")
    assert "Kind: hooked_output" in out and "##" in "".join(
        row[20:] for row in out.splitlines()[-8:]
    )


def test_demos_network_trains_as_well_fused_as_unfused():
    demo, accuracies = runpy.run_path(str(ROOT / "examples" / "demo.py")), {}
    for seed, prepare in itertools.product(range(5), (safe_ops.fuse, safe_ops.revert)):
        torch.manual_seed(seed)
        data, model = demo["load"](), prepare(demo["network"]())
        with safe_ops.patch(ops=() if prepare is safe_ops.fuse else "relu"):  # Fusing cures it too.
            accuracies.setdefault(prepare, []).append(demo["train"](model, *data))
    fused, unfused = map(statistics.mean, accuracies.values())
    print(f"mean accuracy: {fused:.4f} fused, {unfused:.4f} unfused")
    assert fused > 0.97 and abs(fused - unfused) < 0.005


@pytest.mark.parametrize("name", ["top2_router", "masked_attention"])
def test_example_of_an_op_trains(capsys, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with safe_ops.diagnose():  # The other examples run their cured forms under it themselves.
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    before, after = map(float, re.search(r"from (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert after < 0.5 * before


def test_diagnose_reports_nothing_on_the_demos_cured_network():
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    with safe_ops.diagnose() as guard:
        accuracy = demo["train"](safe_ops.fuse(demo["network"]()), *demo["load"]())
    assert guard.faults == [] and accuracy > 0.9
