"""A diagnosis speaks of the user's lines and names, and can list every fault of a run."""

import runpy
import sys

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops import InplaceError, diagnose, protect
from safe_ops import _torch as internals
from safe_ops._autograd import graph

from ..harness import needs_native_engine
from .siblings import CASES


@pytest.fixture
def library(tmp_path):
    source = tmp_path / "site-packages" / "trainer.py"
    source.parent.mkdir()
    source.write_text("def call(function):\n    return function()\n")
    return runpy.run_path(str(source))["call"]


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 5), nn.Sequential(nn.ReLU()))
        self.verdict = nn.Linear(5, 2)

    def forward(self, x, overwrite=False):
        hidden = self.body(x)
        return self.verdict(hidden.add_(1) if overwrite else hidden)


def stepped(library):
    model = Critic()
    loss = library(model(torch.ones(4, 3)).sum)  # saves
    loss.backward(retain_graph=True)
    library(torch.optim.SGD(model.parameters(), 0.1).step)  # writes
    library(loss.backward)  # needs


def test_users_line_stands_before_the_librarys(extension, library):
    with pytest.raises(InplaceError) as caught, diagnose():
        stepped(library)
    error, first = caught.value, stepped.__code__.co_firstlineno
    assert error.written_at.line.endswith("# writes")
    for line in (first + 4, first + 5):
        assert f"{__file__}:{line} (in trainer.py:2)" in str(error)
    assert (error.name, error.module) == ("verdict.weight", "verdict")
    assert "verdict.weight, of shape [2, 5]" in str(error)


@needs_native_engine
def test_so_it_does_in_the_warning_and_in_the_copies(library):
    with pytest.warns(safe_ops.StaleParameterWarning) as caught, protect() as guard:
        stepped(library)
    place = f"{__file__}:{stepped.__code__.co_firstlineno + 4} (in trainer.py:2)"
    assert caught[0].filename == guard.copies[0].line.filename == __file__
    assert place in str(caught[0].message) and place in repr(guard.copies)


def test_layer_is_named_from_the_outermost_module(extension):
    with pytest.raises(InplaceError, match=r"in body\.1\.0 \(ReLU\)") as error, diagnose():
        Critic()(torch.ones(4, 3), True).sum().backward()
    assert (error.value.name, error.value.module) == (None, "body.1.0")


@pytest.mark.parametrize("write", [lambda t: t.mul_(2), lambda t: t._values().mul_(2)])
def test_write_to_a_sparse_tensor_has_its_line(extension, write):
    matrix, x = torch.eye(3).to_sparse(), torch.ones(3, 2, requires_grad=True)
    with pytest.raises(InplaceError) as error, diagnose():
        loss = torch.sparse.mm(matrix, x).sum()
        write(matrix)
        loss.backward()
    assert error.value.written_at.lineno == write.__code__.co_firstlineno


def test_engines_own_thread_finds_the_backward_that_waits_for_it(monkeypatch):
    waiting = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: waiting.append(graph.engine_call()))
    x.backward()
    monkeypatch.setattr(sys, "_current_frames", lambda: {0: waiting[0]})
    assert graph.engine_call() is waiting[0]


CURABLE = [
    "part_of_a_hooked_output",
    "piece",
    "critic_stepped_between_two_losses",
    "backward_reuses_what_it_saved",
    "backward_reuses_a_shared_gradient",
    "input_kept_in_ctx",
]


def test_keep_going_cures_and_lists_each_fault_once(extension, capsys):
    cases = [CASES[name] for name in CURABLE]
    with diagnose(keep_going=True) as guard:
        results = [[case.run() for case in cases] for _ in range(3)]
    assert [(e.kind, e.written_at.lineno) for e in guard.faults] == [
        (c.kind, c.culprit) for c in cases
    ]
    listing = capsys.readouterr().err
    assert "found 6 faults" in listing and listing.count("met 3 times") == 6
    for case, got in zip(cases, results[0], strict=True):
        if case.kind != "parameter":
            torch.testing.assert_close(got, case.run(case.cures[0]))


def test_fault_that_cannot_be_cured_ends_the_run_with_the_list(extension, capsys):
    with pytest.raises(InplaceError, match="leaf"), diagnose(keep_going=True) as guard:
        CASES["piece"].run()
        CASES["weight_rectified"].run()
    assert [error.kind for error in guard.faults] == ["forbidden_view", "leaf"]
    assert capsys.readouterr().err.count("met 1 time:") == 2


def test_reset_stops_guards_that_nothing_holds(extension):
    safe_ops.patch()
    for guard in (diagnose, protect, diagnose):
        guard().start()
    with protect():
        safe_ops.reset()
    assert internals.top_hooks() is None and not internals.in_dispatch_mode()
    assert not safe_ops.is_patched() and not torch.overrides.has_torch_function((torch.ones(1),))
    with pytest.raises(RuntimeError, match="is at version 1"):
        torch.ones((), requires_grad=True).relu().add_(1).backward()


def test_function_modes_may_end_in_any_order(extension):
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode():
        guard = diagnose().start()
    assert torch.ones(1).is_cpu
    with pytest.raises(InplaceError):
        CASES["piece"].run()
    guard.stop()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_weight_is_called_a_weight_and_two_models_are_told_apart(extension):
    actor, critic = Critic(), Critic()
    with pytest.raises(InplaceError) as error, diagnose():
        loss = (actor(torch.ones(4, 3)) + critic(torch.ones(4, 3))).sum()
        critic.verdict.weight.detach().zero_()
        loss.backward()
    assert "in verdict (Linear) of critic (Critic), as its weight" in str(error.value)


def test_module_that_is_not_registered_takes_its_callers_name(extension):
    class Block(nn.Module):
        def forward(self, x):
            return nn.Sigmoid()(x).mul_(2)

    with pytest.raises(InplaceError, match=r"Sigmoid, called by 1 \(Block\)") as error, diagnose():
        nn.Sequential(nn.Linear(2, 2), Block())(torch.ones(2)).sum().backward()
    assert error.value.module == "1"


FEATURES = [protect, diagnose, safe_ops.recompute]


@pytest.mark.parametrize("feature", FEATURES)
def test_first_mistakes_are_told_what_to_write(feature):
    name = feature.__name__
    with pytest.warns(RuntimeWarning, match=rf"`with safe_ops.{name}\(\):`.* start\(\)") as caught:
        feature()
    assert caught[0].filename == __file__
    covered = feature(nn.Identity())
    assert covered(3) == 3
    with pytest.raises(AttributeError, match=rf"no 'parameters'.*`with safe_ops.{name}\(\):`"):
        covered.parameters()
    with feature() as scope:
        assert "start()" in type(scope).__doc__


@pytest.mark.parametrize("guard", [protect, diagnose])
def test_guard_around_backward_alone_asks_for_the_forward(extension, guard):
    loss = torch.ones(3, requires_grad=True).sigmoid().mul_(2).sum()
    with pytest.raises(RuntimeError, match="Put the forward inside") as error, guard():
        loss.backward()
    assert str(error.value).count(f"safe_ops.{guard.__name__}()") == 1


@pytest.mark.parametrize("make", [lambda x: x.softmax(1), lambda x: x.sin().tanh()])
def test_error_under_recompute_has_the_shape_and_the_op(extension, make):
    with (
        pytest.raises(RuntimeError, match=r"\[3, 7\]\], which .*(Softmax|Tanh)"),
        safe_ops.recompute(),
    ):
        make(torch.ones(3, 7, requires_grad=True)).add_(1).sum().backward()
