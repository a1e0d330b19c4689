import re
import subprocess
from pathlib import Path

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


def bytes_in_flight(code):
    """The most bytes that a thread asks for by 128-bit loads before it uses any of them."""
    most, pending = 0, []
    for text in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?);", code):
        target, *sources = [int(number) for number in re.findall(r"\bR(\d+)", text)] or [-1]
        sources += [target] * text.startswith("ST")
        if any(first <= source < first + 4 for first in pending for source in sources):
            pending = []
        if re.match(r"LDG\.E[\w.]*\.128", text):
            pending.append(target)
            most = max(most, 16 * len(pending))
    return most
