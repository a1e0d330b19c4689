import copy
import re
import types

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops import convert, memory_report, revert
from safe_ops._memory import report as report_module
from safe_ops._memory.allocations import live_and_peak
from safe_ops._ops.marks import SAFE

from ..backend.harness import fused_count, node_names
from ..harness import TORCHSCRIPT, assert_equal, assert_same, needs_extension, needs_native_engine


def network():
    features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    return nn.Sequential(features, nn.Flatten(), nn.Dropout(), nn.Linear(36, 2))


def classes(model):
    """The name of each layer's class, or of the Safe class that it stands for."""
    safe = [(layer, SAFE.get(type(layer), ())) for layer in model.modules()]
    return [(cls if isinstance(layer, cls) else type(layer)).__name__ for layer, cls in safe]


def test_keeps_parameters_keys_hooks_mode_and_sharing():
    model, calls = network(), []
    model.add_module("again", model[0][2])
    model[0][1].eval()
    model[0][2].register_forward_hook(lambda *_: calls.append(1))
    before = classes(model), list(model.parameters()), list(model.state_dict())

    assert convert(convert(model)) is model
    assert classes(model)[2:6] == ["SafeConv2d", "SafeBatchNorm2d", "SafeReLU", "SafeMaxPool2d"]
    assert all(a is b for a, b in zip(model.parameters(), before[1], strict=True))
    assert list(model.state_dict()) == before[2]
    assert model.again is model[0][2] and model.training and not model[0][1].training
    model(torch.randn(2, 3, 8, 8))
    assert calls == [1, 1]
    assert revert(model) is model and classes(model) == before[0]


def test_leaves_subclasses_and_the_users_own_choices():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + 1

    wrapped = nn.ReLU()
    wrapped.forward = torch.sin
    model = nn.Sequential(Shifted(), wrapped, safe_ops.SafeReLU())
    before = classes(model)
    assert classes(convert(model)) == classes(revert(model)) == before


@pytest.mark.parametrize(
    ("exclude", "converted"),
    [("0", 1), (["0.2", nn.Dropout], 3), (nn.Conv2d, 4), (iter([nn.Sequential]), 0)],
)
def test_excludes_by_name_or_class(exclude, converted):
    assert (
        sum(name.startswith("Safe") for name in classes(convert(network(), exclude=exclude)))
        == converted
    )


@pytest.mark.parametrize(("exclude", "error"), [(["0", "typo"], ValueError), ([3], TypeError)])
def test_bad_exclusion_changes_nothing(exclude, error):
    model = network()
    with pytest.raises(error, match="exclude"):
        convert(model, exclude=exclude)
    assert classes(model) == classes(network())


def test_trains_exactly_as_stock(backend):
    stock = network()
    results = []
    for model in (convert(copy.deepcopy(stock)), stock):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(3, 4, 3, 8, 8):
            model(x).square().mean().backward()
            optimizer.step()
        results.append(model.state_dict())
    assert_equal(*results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_revert_lets_quantisation_fuse_modules():
    from torch.ao.quantization import fuse_modules

    fused = fuse_modules(revert(convert(network())).eval(), ["0.0", "0.1", "0.2"])
    assert type(fused[0][0]).__name__ == "ConvReLU2d"


def test_report_has_figures_for_each_way():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()

        def forward(self, x):
            return self.act(x) + torch.relu(x)

    x = torch.randn(800, requires_grad=True)
    for model in (Mixed(), convert(Mixed())):
        with safe_ops.patch():
            report = memory_report(model, x)
        assert list(report.layers["act"].values()) == [3200, 101, 3200, 101, 101]
        assert list(report.layers[""].values()) == [3200, 3200, 3200, 3200, 101]
        assert list(report.kept.values()) == [6400, 3301, 6400, 3301, 202]


@needs_native_engine
def test_report_takes_keywords_and_prints_a_summary(capsys):
    class Wide(nn.Sequential):
        def forward(self, *, features, scale):
            return {"loss": super().forward(features).mean() * scale}

    widths = [(8 * n, 8 * n + 8) for n in range(1, 13)]
    model = Wide(*(layer for pair in widths for layer in (nn.Linear(*pair), nn.GELU())))
    report = memory_report(model, features=torch.randn(4000, 8), scale=2)
    assert report.kept["recompute()"] < 0.56 * report.kept["stock"]
    assert report.kept["recompute()"] < report.peak["recompute()"] < 0.7 * report.peak["stock"]
    out = capsys.readouterr().out
    lines = [line.split() for line in out.splitlines()]
    assert lines[1][:2] == ["stock", f"{report.kept['stock'] / 1e6:.1f}"]
    assert lines[1][5] == f"{report.seconds['stock'] * 1e3:,.1f}"
    assert "weights take 0.189 MB and their gradients 0.189 MB" in out
    (linear,) = (line for line in lines if line[:2] == ["*", "(Linear)"])
    assert float(linear[2]) > 5 * float(linear[3])
    assert report.recommended in ("recompute()", "both") and "recompute().start()" in out
    assert all(parameter.grad is None for parameter in model.parameters())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 256) for _ in range(6))
        self.head = nn.Linear(16, 1500)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), torch.arange(512))


@needs_native_engine
def test_report_names_the_loss_groups_layers_and_gives_code_that_works(capsys, monkeypatch):
    monkeypatch.setattr(report_module, "_QUIET_SECONDS", -1)
    model, x = Stack(), torch.randn(16, 32, 16)
    report = memory_report(model, x)
    out, progress = capsys.readouterr()
    assert "measuring checkpointing" in progress and "fuse()" not in report.peak
    assert report.recommended == "checkpointing + recompute()"
    assert (
        "Use checkpointing + recompute(), which" in out
        and "layers.* (TransformerEncoderLayer)" in out
    )
    loss = re.search(r"^the top level and loss +(.+)", out, re.MULTILINE)
    assert [float(size) for size in loss[1].split()] == pytest.approx([512 * 1500 * 4e-6] * 3, 0.03)
    assert not any("forward" in vars(layer) for layer in model.modules())
    exec(report.code, {"model": model})
    model(x).backward()
    peak = live_and_peak(lambda: model(x).backward())[1]
    assert peak == pytest.approx(report.peak[report.recommended], rel=0.1)


@needs_extension
def test_reports_code_for_the_backend_fuses_a_plain_sequential():
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.ReLU())
    names = {"model": model}
    exec(report_module._code(report_module._WAYS['backend="safe_ops"'], model), names)
    assert fused_count(node_names(names["model"](torch.randn(4, 2, 8, 8)))) == 1


def test_report_takes_a_scripted_model():
    model = TORCHSCRIPT.script(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    assert memory_report(model, torch.ones(2, 4)).kept["stock"] > 0


def test_report_recommends_nothing_that_updates_statistics_twice(capsys):
    def block():
        return nn.Sequential(nn.Conv2d(2, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 2, 1))

    model, x = nn.Sequential(*(block() for _ in range(8))), torch.randn(8, 2, 16, 16)
    report, stock = memory_report(model, x), copy.deepcopy(model)
    assert report.peak["checkpointing"] < 0.6 * report.peak[report.recommended]
    assert "Checkpointing is not recommended" in capsys.readouterr().out
    stock(x).sum().backward()
    exec(report.code, {"model": model})
    model(x).sum().backward()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@needs_native_engine
def test_report_tries_fuse_where_there_are_norms():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 1))
    kept = memory_report(model, torch.randn(8, 3, 16, 16)).kept
    assert kept["fuse() + recompute()"] < kept["fuse()"] < 0.75 * kept["stock"]
    assert (
        "checkpointing" not in kept
        and "Native" in model[:2](torch.randn(2, 3, 2, 2)).grad_fn.name()
    )


@needs_extension
def test_report_names_each_norm_that_did_not_fuse_and_times_channels_last(capsys):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8)
    model = nn.Sequential(*layers, type("OwnNorm", (nn.GroupNorm,), {})(2, 8))
    model[0].unused = nn.BatchNorm1d(2)
    report, out = memory_report(model, torch.randn(8, 3, 16, 16)), capsys.readouterr().out
    assert [name for name, reason in report.norms.items() if reason is None] == ["1"]
    assert "1 of 4 norms ran fused" in out and "In channels-last, that step takes" in out
    for reason, name in [
        ("not called", "0.unused"),
        ("no nn.Sequential", "3"),
        ("OwnNorm", "4"),
    ]:
        assert re.search(rf"{reason}.*:\n +{name}\n", out)
    assert report.channels_last_seconds > 0 and model[0].weight.is_contiguous()


def test_report_does_not_recommend_a_layout_that_the_model_refuses(capsys):
    class Flat(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(-1)

    assert memory_report(Flat(3, 8, 3), torch.randn(2, 3, 8, 8)).channels_last_seconds is None
    assert "channels-last" not in capsys.readouterr().out


def test_report_has_no_peak_where_backward_fails():
    model = nn.Sequential(nn.ReLU(), nn.Hardtanh(inplace=True))
    peak = memory_report(model, torch.randn(9, requires_grad=True)).peak
    assert peak["stock"] is None and peak["convert()"] > 0


def test_report_leaves_everything_as_it_was(capsys):
    model = nn.Sequential(nn.ReLU(True), convert(network(), exclude="2"))
    table, x = nn.Embedding(5, 3, max_norm=0.1), torch.randn(2, 3, 8, 8)
    pending = model.eval()(x.clone()).sum()
    model.train()

    def state():
        return copy.deepcopy([model.state_dict(), table.state_dict(), x, torch.get_rng_state()])

    before, kinds, buffers = state(), classes(model), list(model.buffers())
    memory_report(model, x)
    memory_report(table, torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="channels"):
        memory_report(model, x[:, :2])
    assert_same(state(), before)
    assert classes(model) == kinds and not safe_ops.is_patched()
    assert all(a is b for a, b in zip(model.buffers(), buffers, strict=True))
    pending.backward()


@pytest.mark.slow
@pytest.mark.parametrize("is_patched", [False, True])
def test_report_leaves_compiled_code_and_the_patch_alone(is_patched):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    if is_patched:
        safe_ops.patch()
    counter, model, x = CompileCounter(), convert(network()), torch.randn(2, 3, 8, 8)
    compiled = torch.compile(model, backend=counter)
    compiled(x)
    memory_report(compiled, x)
    compiled(x)
    assert counter.frame_count == 1 and safe_ops.is_patched() == is_patched


def test_report_leaves_plain_attributes_as_they_were():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.calls, self.history = nn.RNNCell(4, 4), 0, []
            self.state, self.total = torch.zeros(2, 4), {"sum": torch.zeros(())}
            self.cache = types.SimpleNamespace(keys=[torch.zeros(2)])

        def forward(self, x, given):
            self.state = self.made = self.cell(x, self.state)
            self.calls += 1
            self.history.append(1)
            for tensor in (self.total["sum"], self.cache.keys[0], given.keys[0]):
                tensor += 1
            return self.state

    model = Stateful()
    given, before = copy.deepcopy(model.cache), dict(vars(model))
    report = safe_ops.memory_report(model, torch.randn(2, 4), given)
    assert vars(model).keys() == before.keys() and None not in report.peak.values()
    assert all(vars(model)[name] is value for name, value in before.items())
    assert not any(
        t.any() for t in (model.state, model.total["sum"], *model.cache.keys, *given.keys)
    )
    assert model.history == []
