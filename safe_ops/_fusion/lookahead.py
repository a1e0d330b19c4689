"""Reads ahead in the code that has called a layer, to see what becomes of the layer's result.

It follows the caller's own bytecode, with the values that its variables and attributes have now,
and runs none of the user's code. So nothing is traced, and a flag, a child or a hook may change at
any time. Whatever it does not understand ends the search.
"""

import enum
import sys
from types import FrameType
from typing import Any, Protocol

from . import bytecode
from .bytecode import Kind, Load, Program, Step


class Symbol(enum.Enum):
    RESULT = "the layer's result"
    SUM = "that result plus another tensor"
    TENSOR = "a tensor that is yet to be made"
    UNKNOWN = "anything"


class Fate(enum.Enum):
    ACTIVATED = "it reaches an activation, and nothing else"
    PASSED_ON = "it comes out as it went in, and nothing else has seen it"
    UNKNOWN = "anything may see it"


class Judge(Protocol):
    """What the search needs to know of PyTorch."""

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value if that can be had without running any code, and else ``Symbol.UNKNOWN``."""

    def fate_in(self, callee: Any) -> Fate:
        """What becomes of the first argument of this call."""

    def is_harmless(self, callee: Any) -> bool:
        """Whether a call with one tensor makes a tensor, and may as well come before the layer."""

    def is_tensor(self, value: Any) -> bool: ...


_SIMPLE = (type(None), bool, int, float, str)
_MOST_STEPS = 100


class _Lost(Exception):
    pass


def _is_followed(value: Any) -> bool:
    return value is Symbol.RESULT or value is Symbol.SUM


def _holds(test: str, value: Any) -> bool:
    if isinstance(value, Symbol):
        raise _Lost
    if test in ("NONE", "NOT_NONE"):
        return (value is None) == (test == "NONE")
    if type(value) not in _SIMPLE and (
        hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
    ):
        raise _Lost
    return bool(value) == (test == "TRUE")


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.version_info < (3, 13):  # The frame keeps this copy, and with it dead tensors.
        snapshot.clear()
    return variables


class _Search:
    def __init__(self, frame: FrameType, program: Program, judge: Judge) -> None:
        self._variables, self._globals = variables_of(frame), frame.f_globals
        self._program, self._judge = program, judge
        self._stack: list[Any] = []
        self._holders: set[str] = set()  # The locals that the result has been stored in.

    def value_of(self, load: Any) -> Any:
        if type(load) is not Load:
            return load
        value = None
        for step in load.steps:
            value = self._loaded(step, value)
        return value

    def _loaded(self, step: Step, owner: Any) -> Any:
        kind = step.kind
        if kind is Kind.ATTRIBUTE:
            return self._judge.attribute(owner, step.argument)
        if kind is Kind.CONSTANT:
            return step.argument
        scope = self._variables if kind is Kind.LOCAL else self._globals
        return scope.get(step.argument, Symbol.UNKNOWN)

    def _pop(self) -> Any:
        if not self._stack:
            raise _Lost
        return self._stack.pop()

    def _give_up_result(self, index: int) -> None:
        """From this step on, nothing may reach the result by any other way."""
        live = self._program.live[index]
        is_held = any(
            name in live and _is_followed(self._variables[name]) for name in self._holders
        )
        if is_held or any(map(_is_followed, self._stack)):
            raise _Lost

    def _call(self, count: int) -> Any:
        """The call's value, or None if it is the activation."""
        *rest, first = [self._pop() for _ in range(count)] or [Symbol.UNKNOWN]
        callee = self._pop()
        if _is_followed(first) and all(type(value) in _SIMPLE for value in rest):
            fate = self._judge.fate_in(callee)
            if fate is Fate.ACTIVATED:
                return None
            if fate is Fate.PASSED_ON and not rest:
                return first
        elif not rest and self._is_tensor(first) and self._judge.is_harmless(callee):
            return Symbol.TENSOR
        raise _Lost

    def _is_tensor(self, value: Any) -> bool:
        return value is Symbol.TENSOR or self._judge.is_tensor(value)

    def _add(self, inplace: bool) -> None:
        right, left = self._pop(), self._pop()
        if right is Symbol.RESULT and not inplace:
            left, right = right, left
        if left is not Symbol.RESULT or not self._is_tensor(right):
            raise _Lost

    def run(self, site: bytecode.Site, value: Symbol) -> tuple[Fate, Symbol]:
        stack, steps, index = self._stack, self._program.steps, site.after
        stack += [self.value_of(load) if load else Symbol.UNKNOWN for load in site.below]
        stack.append(value)
        for _ in range(_MOST_STEPS):
            step, index = steps[index], index + 1
            kind = step.kind
            if kind is Kind.LOCAL or kind is Kind.GLOBAL or kind is Kind.CONSTANT:
                stack.append(self._loaded(step, None))
            elif kind is Kind.ATTRIBUTE:
                stack.append(self._loaded(step, self._pop()))
                if stack[-1] is Symbol.UNKNOWN:  # A property could do anything.
                    raise _Lost
            elif kind is Kind.STORE:
                self._variables[step.argument] = self._pop()
                self._holders.add(step.argument)
            elif kind is Kind.CALL:
                if (made := self._call(step.argument)) is None:
                    # A local that takes the activation's result is not live here.
                    self._give_up_result(index)
                    return Fate.ACTIVATED, value
                stack.append(made)
            elif kind is Kind.ADD:
                self._add(step.argument)
                self._give_up_result(index)
                stack.append(value := Symbol.SUM)
            elif kind is Kind.IS:
                right, left = self._pop(), self._pop()
                if isinstance(left, Symbol) or isinstance(right, Symbol):
                    raise _Lost
                stack.append((left is right) != bool(step.argument))
            elif kind is Kind.JUMP or kind is Kind.BRANCH:
                if kind is Kind.JUMP or _holds(step.argument, self._pop()):
                    index = step.target or 0
            elif kind is Kind.POP:
                self._pop()
            elif kind is Kind.RETURN and self._pop() is value:
                return Fate.PASSED_ON, value
            else:
                break
        raise _Lost


def fate_after_call(
    frame: FrameType, callee: Any, value: Symbol, judge: Judge
) -> tuple[Fate, Symbol]:
    """What becomes of value, if the call of callee that this frame is making returns it."""
    program = bytecode.read(frame.f_code)
    site = program and program.sites.get(frame.f_lasti)
    if not program or not site:
        return Fate.UNKNOWN, value
    search = _Search(frame, program, judge)
    try:
        # The frame may have called something else, such as map(), which has called the layer.
        if search.value_of(site.callee) is callee:
            return search.run(site, value)
    except _Lost:
        pass
    return Fate.UNKNOWN, value
