"""diagnose() names what outlives the step, and its statement gives the program that was meant."""

import collections
import re
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import safe_ops
from safe_ops._guard.explain import variables

from .test_siblings import diagnosed


class Slotted:
    __slots__ = ("state",)


# How a model reads and writes its state, and what it needs for that.
HOMES = {
    "private": ("self._state", {}),
    "helper": ("self.memory.state", {"memory": types.SimpleNamespace}),
    "slots": ("self.memory.state", {"memory": Slotted}),
    "child": ("self.cell._state", {}),
    "dict": ("self._cache['h']", {"_cache": dict}),
    "deque": ("self._past[0]", {"_past": lambda: collections.deque([None])}),
}


class Recurrent(nn.Module):
    def __init__(self, home):
        super().__init__()
        self.cell, (self.home, parts) = nn.GRUCell(2, 2), HOMES[home]
        for name, make in parts.items():
            setattr(self, name, make())
        self.keep(torch.zeros(1, 2))

    def keep(self, state):
        exec(f"{self.home} = state")

    def forward(self, x):
        previous = eval(self.home)
        self.keep(out := self.cell(x, previous))
        return out


def train(home, statement="pass"):
    torch.manual_seed(0)
    model = Recurrent(home)
    for _ in range(2):
        sum(model(x).sum() for x in torch.randn(3, 1, 2)).backward()
        exec(statement)
    return [p.grad for p in model.parameters()]


def cure_of(program):
    return " ".join(str(diagnosed(program)).partition("Cure:")[2].split())


@pytest.mark.parametrize("home", HOMES)
def test_statement_for_the_loop_truncates_between_steps_alone(extension, home):
    cure = cure_of(lambda: train(home))
    statement = re.search(r"\(in the loop, (.*?detach\(\))\)", cure)[1]
    assert f"`{HOMES[home][0]}`" in cure and "previous" not in cure
    meant = train(home, "model.keep(eval(model.home, {'self': model}).detach())")
    torch.testing.assert_close(train(home, statement), meant)


def test_state_that_only_a_closure_holds_is_not_named(extension):
    def recurrence():
        cell, state = nn.GRUCell(2, 2), torch.zeros(1, 2)

        def forward(x):
            nonlocal state
            previous = state
            state = cell(x, previous)
            return state

        return forward

    def program():
        forward = recurrence()
        for _ in range(2):
            sum(forward(x).sum() for x in torch.randn(3, 1, 2)).backward()

    cure = cure_of(program)
    assert cure.startswith("That tensor") and " = " not in cure


def test_shell_that_runs_the_loop_is_no_holder(extension):
    """IPython keeps a notebook's variables in an attribute of its own."""
    source = """
class Shell:
    def run(self, cell, **variables):
        self.user_ns = variables
        exec(cell, self.user_ns)
"""
    exec(compile(source, "site-packages/shell.py", "exec"), library := {})
    cell = "for _ in range(2): state = net(state, state); state.sum().backward()"
    names = {"net": nn.GRUCell(2, 2), "state": torch.zeros(2)}
    assert cure_of(lambda: library["Shell"]().run(cell, **names)).startswith("`state`")


def test_search_keeps_no_callers_tensor_alive(extension, no_collector):
    net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(True))

    def step():
        fake = net(torch.ones(2))
        net(fake.detach()).sum().backward()
        net(fake).sum().backward()
        return weakref.ref(fake)

    with safe_ops.diagnose():
        assert step()() is None


def test_correct_loop_searches_no_variables(extension, monkeypatch):
    dataset = [types.SimpleNamespace(rows=[[n] for n in range(9)]) for _ in range(1000)]
    generator, critic, looks, parts = nn.Linear(2, 2), nn.Linear(2, 1), [], variables._parts

    def counted(*args):
        looks[-1] += 1
        return parts(*args)

    monkeypatch.setattr(variables, "_parts", counted)
    with safe_ops.diagnose():
        for _ in dataset[:6]:
            looks.append(0)
            fake = generator(torch.ones(2))
            critic(fake.detach()).backward()
            critic(fake).backward()
    assert looks == [0] * 6
    assert variables.variable_of(object()) is None and looks[-1]  # A search would be counted.


def test_layer_that_was_pruned_before_the_block(extension):
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    nn.utils.prune.l1_unstructured(attention.out_proj, "weight", 0.3)
    cure = cure_of(lambda: [attention(x, x, x)[0].sum().backward() for _ in range(2)])
    assert "hook does not run" in cure and "detach" not in cure


def test_inference_tensor_that_another_thread_meets(extension):
    errors = []

    def fill(loader):
        try:
            loader.slots[0].copy_(torch.ones(3))
        except RuntimeError as error:
            errors.append(error)

    def program():
        with torch.inference_mode():
            other = torch.zeros(3)
            slot = torch.empty(3)
        loader = types.SimpleNamespace(other=other, slots=[slot])
        (thread := threading.Thread(target=fill, args=[loader])).start()
        thread.join()
        raise errors[0]

    with pytest.raises(safe_ops.InplaceError) as caught, safe_ops.diagnose():
        program()
    assert caught.value.written_at.line == "slot = torch.empty(3)"


@pytest.mark.parametrize(
    ("writer", "words"),
    [
        (nn.Dropout(0.1, inplace=True), r"dropout in 2 \(Dropout\)"),
        (nn.Sequential(nn.SiLU(inplace=True)), r"silu in 2\.0 \(SiLU\)"),
    ],
)
def test_layer_that_wrote_is_named(extension, writer, words):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), writer, nn.Linear(4, 4), nn.ReLU(True))
    error = diagnosed(lambda: model(torch.randn(3, 4)).sum().backward())
    assert re.search(rf"Written by {words} of model", str(error))
