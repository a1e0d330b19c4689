import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def functions(binary, *options):
    """The machine code of each kernel in a library or a cubin, by name."""
    dump = subprocess.run(
        [CUOBJDUMP, "--dump-sass", *options, binary],
        env={"NVDISASM_PATH": CUOBJDUMP.parent, "PATH": CUOBJDUMP.parent},
        check=True,
        capture_output=True,
        text=True,
    )
    parts = re.split(r"Function : (\S+)", dump.stdout)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def has_wide(instruction, code):
    return bool(re.search(rf"\b{instruction}\.E[\w.]*\.128\b", code))


def spills(code):
    """Whether the code touches local memory, as a spilled register would."""
    return bool(re.search(r"\b(LDL|STL)\b", code))


def registers(binary, *options):
    """How many a thread of each kernel takes, by name."""
    command = [CUOBJDUMP, "--dump-resource-usage", *options, binary]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {name: int(count) for name, count in re.findall(r"Function (\S+):\s+REG:(\d+)", dump)}


class Phase(NamedTuple):
    """Counts of instructions between two barriers."""

    once: int  # Those outside its largest loop.
    loop: int  # The longest way through that loop, without entering another.


def _phase(code):
    """It takes instructions by address. The inner loops serve unaligned memory alone."""
    jumps = {
        at: int(to[1], 16) for at, text in code.items() if (to := re.search(r"BRA.*0x(\w+)", text))
    }
    loops = [range(to, at + 16, 16) for at, to in jumps.items() if to < at]
    if not loops:
        return Phase(len(code), 0)
    outer, longest = max(loops, key=len), {}
    for at in reversed(outer):
        if not any(at in loop for loop in loops if loop != outer):
            nexts = [jumps.get(at), None if re.match(r"BRA 0x", code[at]) else at + 16]
            ways = [0] if at == outer[-1] else [longest[to] for to in nexts if to in longest]
            longest |= {at: 1 + max(ways)} if ways else {}
    return Phase(len(code) - len(outer), longest[outer[0]])


def phases(code):
    """What follows the last exit is the slow path of a division, and is left out."""
    parts = [{}]
    for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code[: code.rindex("EXIT") + 6]):
        parts[-1][int(at, 16)] = text
        parts += [{}] * text.startswith("BAR")
    return [_phase(part) for part in parts]
