"""The bytecode search, on stand-ins for layers. It needs no tensor, so any Python can run it."""

import sys
import weakref

import pytest

from safe_ops._fusion import lookahead
from safe_ops._fusion.lookahead import Fate


class Value:
    def __add__(self, other):
        return self


def act(x, *options, inplace=False):
    return x


def same(x):
    return x


def harmless(x):
    return x


def other(*xs):
    return Value()


class Judge:
    def attribute(self, owner, name):
        return (
            vars(owner).get(name, lookahead.UNKNOWN) if type(owner) is Block else lookahead.UNKNOWN
        )

    def fate_in(self, callee):
        return {act: Fate.ACTIVATED, same: Fate.PASSED_ON}.get(callee, Fate.UNKNOWN)

    def is_harmless(self, callee):
        return callee is harmless

    def is_tensor(self, value):
        return type(value) is Value


class Block:
    def __init__(self):
        def norm(x):
            found = lookahead.fate_after_call(sys._getframe(1), norm, lookahead.RESULT, Judge())
            self.fates.append(found[0])
            return Value()

        self.norm, self.fates = norm, []
        self.act, self.same, self.harmless, self.other = act, same, harmless, other
        self.nothing, self.yes, self.no = None, True, False


def fates_of(body):
    scope = {"act": act, "other": other}
    exec("def forward(self, x):\n " + body.replace("\n", "\n "), scope)
    for _ in range(20):  # Python specialises code that has run a few times.
        scope["forward"](block := Block(), Value())
    return set(block.fates)


MANY = "\n".join(f"v{n} = x" for n in range(300))


@pytest.mark.parametrize(
    "body",
    [
        "return self.act(self.norm(x))",
        "return other(x, act(self.norm(self.other(x)), 0.2, inplace=True))",
        "x = self.norm(x); x = self.same(x); x = self.act(x); return x",
        "y = self.norm(x)\nz = self.act(y)\ny = z\nreturn y",
        "y = self.norm(x)\ny += x\nreturn self.act(y)",
        "return act(x + self.norm(x))",
        "return act(self.norm(x) + self.harmless(self.harmless(x)))",
        "y = self.norm(x)\nif self.same is not None: x = self.harmless(x)\ny += x\nreturn act(y)",
        "y = self.norm(x)\nif self.nothing is not None: y = other(y)\nreturn act(y)",
        "y = self.norm(x)\nif self.no or not self.yes: y = other(y)\nreturn act(y)",
        "y = self.norm(x)\nif self.yes: y = act(y)\nelse: y = other(y)\nreturn y",
        "for norm in [self.norm] * 2:\n y = norm(x)\n x = act(y)\nreturn x",
        "f = lambda: self\nreturn self.act(self.norm(x))",
        MANY + "\ny = self.norm(v299)\nreturn act(y)",
    ],
    ids=lambda body: body[-60:],
)
def test_result_that_only_an_activation_sees(body):
    assert fates_of(body) == {Fate.ACTIVATED}


@pytest.mark.parametrize(
    "body",
    [
        "y = self.norm(x)\nreturn act(y), y",
        "y = self.norm(x)\nz = y\ny = act(y)\nreturn other(y, z)",
        "y = self.norm(x)\nact(y, inplace=True)\nreturn y",
        "y = self.norm(x)\nreturn other(y, act(y))",
        "y = self.norm(x)\nz = act(y)\nif self.no: return y\nreturn z",
        "y = self.norm(x)\nz = act(y + x)\nreturn other(y, z)",
        "y = self.norm(x)\nx += y\nreturn act(x)",
        "y = self.norm(x)\nreturn act(y + y)",
        "return act(self.norm(x) + 1)",
        "return act(self.norm(x) + x + x)",
        "return act(self.norm(x) + self.other(x))",
        "return act(self.norm(x), x)",
        "y = self.norm(x)\nother(x)\nreturn act(y)",
        "y = self.norm(x)\nif self.yes: y = other(y)\nreturn act(y)",
        "self.kept = y = self.norm(x)\nreturn act(y)",
        "return act(y := self.norm(x)), y",
        "y = self.norm(x)\nf = lambda: y\nreturn act(y)",
        "y = self.norm(x)\nz = act(y)\nreturn [y for _ in range(2)]",
        "y = self.norm(x)\nz = act(y)\nreturn locals()",
        "y = self.norm(x)\ntry: return act(y)\nexcept ValueError: return y",
        "y = x\nfor _ in range(2):\n other(y)\n y = self.norm(x)\n x = act(y)\nreturn x",
        "return act(list(map(self.norm, [x])))",
        "return act(sorted([x], key=self.norm))",
        "return act(self.norm(*[x]))",
        "return (other if self.yes else act)(self.norm(x))",
        "y = self.norm(x)\nreturn (other if self.yes else act)(y)",
    ],
    ids=lambda body: body[-60:],
)
def test_result_that_something_else_may_see(body):
    assert fates_of(body) == {Fate.UNKNOWN}


def test_returned_result_is_passed_on():
    assert fates_of("y = self.norm(x)\ny += x\nreturn self.same(y)") == {Fate.PASSED_ON}


def test_looking_keeps_no_variable_alive():
    def forward(self):
        x = Value()
        watched = weakref.ref(x)
        x = act(self.norm(x))
        return watched()

    assert forward(Block()) is None
