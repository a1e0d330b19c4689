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
from .bytecode import (
    ADD,
    ATTRIBUTE,
    BRANCH,
    CALL,
    CONSTANT,
    GLOBAL,
    IS,
    JUMP,
    LOCAL,
    POP,
    RETURN,
    STORE,
    Load,
)


class Symbol(str):
    """Stands for a value that cannot be had now."""


RESULT = Symbol("the layer's result")
SUM = Symbol("that result plus another tensor")
TENSOR = Symbol("a tensor that is yet to be made")
UNKNOWN = Symbol("anything")


class Fate(enum.Enum):
    ACTIVATED = "it reaches an activation, and nothing else"
    PASSED_ON = "it comes out as it went in, and nothing else has seen it"
    UNKNOWN = "anything may see it"


class Judge(Protocol):
    """What the search needs to know of PyTorch."""

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value if that can be had without running any code, and else ``UNKNOWN``."""

    def fate_in(self, callee: Any) -> Fate:
        """What becomes of the first argument of this call."""

    def is_harmless(self, callee: Any) -> bool:
        """Whether a call with one tensor makes a tensor, and may as well come before the layer."""

    def is_tensor(self, value: Any) -> bool: ...


_SIMPLE = (type(None), bool, int, float, str)
_MOST_STEPS = 100


def _holds(test: str, value: Any) -> bool | None:
    """None if that is not known, or the test could run the user's code."""
    kind = type(value)
    if kind is Symbol:
        return None
    if test in ("NONE", "NOT_NONE"):
        return (value is None) == (test == "NONE")
    if kind not in _SIMPLE and (hasattr(kind, "__bool__") or hasattr(kind, "__len__")):
        return None
    return bool(value) == (test == "TRUE")


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if sys.version_info < (3, 13):  # The frame keeps this copy, and with it dead tensors.
        snapshot.clear()
    return variables


def _value_of(load: Load | None, variables: dict[str, Any], frame: FrameType, judge: Judge) -> Any:
    value: Any = UNKNOWN
    for kind, name, _, _ in load.steps if load else ():
        if kind is ATTRIBUTE:
            value = judge.attribute(value, name)
        elif kind is CONSTANT:
            value = name
        else:
            value = (variables if kind is LOCAL else frame.f_globals).get(name, UNKNOWN)
    return value


def _called(stack: list[Any], count: int, judge: Judge) -> Any:
    """Pop a call. This gives its value, or None if it is the activation."""
    if not 0 < count < len(stack):
        return UNKNOWN
    callee, first, *rest = stack[-count - 1 :]
    del stack[-count - 1 :]
    if first is RESULT or first is SUM:
        if rest and not all(type(value) in _SIMPLE for value in rest):
            return UNKNOWN
        fate = judge.fate_in(callee)
        return None if fate is Fate.ACTIVATED else first if fate is Fate.PASSED_ON else UNKNOWN
    is_tensor = first is TENSOR or judge.is_tensor(first)
    return TENSOR if is_tensor and not rest and judge.is_harmless(callee) else UNKNOWN


def _added(left: Any, right: Any, inplace: bool, judge: Judge) -> Symbol:
    if right is RESULT and not inplace:
        left, right = right, left
    return SUM if left is RESULT and (right is TENSOR or judge.is_tensor(right)) else UNKNOWN


def _is_reachable(stack: list[Any], variables: dict[str, Any], live: set[str]) -> bool:
    """Whether the program can still get at the result, which an op has just taken."""
    for value in (*stack, *map(variables.get, live)):  # noqa: SIM110  This is the faster form.
        if value is RESULT or value is SUM:
            return True
    return False


def fate_after_call(
    frame: FrameType, callee: Any, value: Symbol, judge: Judge
) -> tuple[Fate, Symbol]:
    """What becomes of value, if the call of callee that this frame is making returns it."""
    program = bytecode.read(frame.f_code)
    if not program or not (site := program.sites.get(frame.f_lasti)):
        return Fate.UNKNOWN, value
    variables = variables_of(frame)
    # The frame may have called something else, such as map(), which has called the layer.
    if _value_of(site.callee, variables, frame, judge) is not callee:
        return Fate.UNKNOWN, value
    # What lies under the known part of the stack is unknown too.
    stack = [
        UNKNOWN,
        UNKNOWN,
        *[_value_of(load, variables, frame, judge) for load in site.below],
        value,
    ]
    steps, index = program.steps, site.after
    for _ in range(_MOST_STEPS):
        kind, argument, target, _ = steps[index]
        index += 1
        if kind is LOCAL:
            stack.append(variables.get(argument, UNKNOWN))
        elif kind is GLOBAL:
            stack.append(frame.f_globals.get(argument, UNKNOWN))
        elif kind is CONSTANT:
            stack.append(argument)
        elif len(stack) < 3 and kind is not JUMP:
            break
        elif kind is STORE:
            variables[argument] = stack.pop()
        elif kind is ATTRIBUTE:
            stack[-1] = judge.attribute(stack[-1], argument)
            if stack[-1] is UNKNOWN:  # A property could do anything.
                break
        elif kind is CALL:
            made = _called(stack, argument, judge)
            if made is None and not _is_reachable(stack, variables, program.live[index]):
                return Fate.ACTIVATED, value
            if made is None or made is UNKNOWN:
                break
            stack.append(made)
        elif kind is ADD:
            right, left = stack.pop(), stack.pop()
            value = _added(left, right, argument, judge)
            if value is UNKNOWN or _is_reachable(stack, variables, program.live[index]):
                break
            stack.append(value)
        elif kind is IS:
            right, left = stack.pop(), stack.pop()
            is_known = type(left) is not Symbol and type(right) is not Symbol
            stack.append((left is right) != bool(argument) if is_known else UNKNOWN)
        elif kind is JUMP or kind is BRANCH:
            if (jumps := kind is JUMP or _holds(argument, stack.pop())) is None:
                break
            index = (target or 0) if jumps else index
        elif kind is POP:
            stack.pop()
        else:
            return Fate.PASSED_ON if kind is RETURN and stack[-1] is value else Fate.UNKNOWN, value
    return Fate.UNKNOWN, value
