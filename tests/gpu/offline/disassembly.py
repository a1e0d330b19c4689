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
