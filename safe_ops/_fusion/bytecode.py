"""A function's bytecode as a few kinds of step, which are the same on every Python.

Any instruction that is not known here becomes an ``OTHER`` step, at which a reader must give up.
"""

import dis
import inspect
import weakref
from types import CodeType
from typing import Any, NamedTuple

# The kinds of step. They are no enum, since reaching its members would double the cost of a search.
LOCAL = "pushes a local or a closure's variable"
GLOBAL = "pushes a global"
CONSTANT = "pushes a constant"
ATTRIBUTE = "replaces the top by its attribute"
STORE = "pops into a local"
POP = "drops the top"
CALL = "calls with this many arguments"
ADD = "adds the top two, in place if the argument is true"
IS = "compares the top two by identity, and inverts that if the argument is true"
BRANCH = "pops, and jumps if the test that the argument names holds"
JUMP = "jumps"
RETURN = "returns the top"
OTHER = "does something else"


class Step(NamedTuple):
    kind: str
    argument: Any = None
    target: int | None = None  # The index of the step that it may jump to.
    names: tuple[str, ...] = ()  # The locals that it may read.


class Load(NamedTuple):
    """A value on the stack that comes from a chain of attributes, such as ``self.relu``."""

    steps: tuple[Step, ...]


class Site(NamedTuple):
    """A call. Under its arguments lie these values, and maybe others that are not known."""

    callee: Load | None
    below: tuple[Load | None, ...]
    after: int


class Program(NamedTuple):
    steps: list[Step]
    sites: dict[int, Site]  # By each offset that a frame may show during the call.
    live: list[set[str]]  # For each step, the locals that may be read from there on.


_SILENT = frozenset(
    "NOP RESUME CACHE PRECALL PUSH_NULL KW_NAMES EXTENDED_ARG TO_BOOL NOT_TAKEN".split()  # noqa: SIM905
)
_LOCALS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF")
_SIMPLE = {
    "LOAD_GLOBAL": GLOBAL,
    "LOAD_CONST": CONSTANT,
    "LOAD_SMALL_INT": CONSTANT,
    "LOAD_ATTR": ATTRIBUTE,
    "LOAD_METHOD": ATTRIBUTE,
    "STORE_FAST": STORE,
    "POP_TOP": POP,
    "CALL": CALL,
    "CALL_METHOD": CALL,
    "CALL_FUNCTION": CALL,
    "IS_OP": IS,
    "RETURN_VALUE": RETURN,
}
_SUMS = {"BINARY_ADD": False, "INPLACE_ADD": True, "BINARY_OP+": False, "BINARY_OP+=": True}
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# With these, a function reads its locals without naming them.
_REFLECTION = frozenset(("locals", "vars", "eval", "exec", "breakpoint", "f_locals"))


def _local(name: str) -> Step:
    return Step(LOCAL, name, names=(name,))


def _translate(instruction: dis.Instruction) -> list[Step]:
    """A jump's target is still an offset. A callable takes one place on the stack, and not two."""
    name, value = instruction.opname, instruction.argval
    if name in _SILENT:
        return []
    if name in _LOCALS:
        return [_local(value)]
    if name in _SIMPLE:
        return [Step(_SIMPLE[name], value)]
    if name in ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"):
        return [_local(value[0]), _local(value[1])]
    if name == "STORE_FAST_LOAD_FAST":
        return [Step(STORE, value[0]), _local(value[1])]
    if name in ("CALL_KW", "CALL_FUNCTION_KW"):
        return [Step(POP), Step(CALL, value)]
    if name == "RETURN_CONST":
        return [Step(CONSTANT, value), Step(RETURN)]
    if name + instruction.argrepr in _SUMS:
        return [Step(ADD, _SUMS[name + instruction.argrepr])]
    if name.startswith("POP_JUMP"):
        return [Step(BRANCH, name.partition("_IF_")[2], value)]
    if name in ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD"):
        return [Step(JUMP, None, value)]
    if instruction.opcode in _JUMPS:
        return [Step(OTHER, name, value)]
    named = value if isinstance(value, tuple) else (value,)
    return [Step(OTHER, name, names=tuple(n for n in named if isinstance(n, str)))]


def _liveness(steps: list[Step]) -> list[set[str]]:
    live: list[set[str]] = [set() for _ in range(len(steps) + 1)]
    is_changing = True
    while is_changing:
        is_changing = False
        for index, step in reversed(list(enumerate(steps))):
            names = set() if step.kind in (JUMP, RETURN) else set(live[index + 1])
            if step.target is not None:
                names |= live[step.target]
            if step.kind is STORE:
                names.discard(step.argument)
            names.update(step.names)
            is_changing |= names != live[index]
            live[index] = names
    return live


def _calls(steps: list[Step]) -> dict[int, Site]:
    """By step. What is known of the stack is forgotten wherever two paths meet."""
    stack: list[Load | None] = []
    sites, targets = {}, {step.target for step in steps}
    for index, step in enumerate(steps):
        if index in targets:
            stack = []
        if step.kind in (LOCAL, GLOBAL, CONSTANT):
            stack.append(Load((step,)))
        elif step.kind is ATTRIBUTE and stack:
            stack[-1] = stack[-1] and Load((*stack[-1].steps, step))
        elif step.kind is POP:
            del stack[-1:]
        elif step.kind is ADD:
            stack[-2:] = [None]
        elif step.kind is CALL and len(stack) > step.argument:
            *below, callee = stack[: len(stack) - step.argument]
            sites[index], stack = Site(callee, tuple(below), index + 1), [*below, None]
        else:
            stack = []
    return sites


def _read(code: CodeType) -> Program | None:
    """None for a function whose locals could be seen in a way that its steps do not show."""
    instructions = list(dis.get_instructions(code))
    has_handlers = getattr(code, "co_exceptiontable", None) or any(
        instruction.opname.startswith("SETUP_") for instruction in instructions
    )
    is_plain = code.co_flags & (inspect.CO_OPTIMIZED | inspect.CO_GENERATOR) == inspect.CO_OPTIMIZED
    if has_handlers or not is_plain or _REFLECTION.intersection(code.co_names):
        return None
    steps: list[Step] = []
    first, last = {}, {}
    ends = [*(instruction.offset for instruction in instructions[1:]), len(code.co_code)]
    for instruction, end in zip(instructions, ends, strict=True):
        first[instruction.offset] = len(steps)
        if translated := _translate(instruction):
            steps += translated
            last[len(steps) - 1] = range(instruction.offset, end, 2)
    steps = [s if s.target is None else Step(s.kind, s.argument, first[s.target]) for s in steps]
    sites = {offset: site for index, site in _calls(steps).items() for offset in last[index]}
    return Program(steps, sites, _liveness(steps))


_programs: dict[int, Program | None] = {}  # By identity, since hashing code takes long.


def read(code: CodeType) -> Program | None:
    if id(code) not in _programs:
        _programs[id(code)] = _read(code)
        weakref.finalize(code, _programs.pop, id(code), None).atexit = False
    return _programs[id(code)]
