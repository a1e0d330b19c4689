"""The parts that each need a process with its own environment."""

import os
import subprocess
import sys
import tempfile
import time

from safe_ops._bench.tables import table_header, table_row

_STARTS = {
    "import torch": "",
    "the first op": "import safe_ops; safe_ops.relu(torch.ones(1))",
    "the first guard": "import safe_ops; safe_ops.protect().start().stop()",
}


def without_extension(seconds: float) -> None:
    command = [sys.executable, "-m", "benchmarks", "--no-compile", f"--seconds={seconds / 3}"]
    for part in (["ops", "--only=2^22"], ["guard"]):
        print(flush=True)
        subprocess.run(
            [*command, *part], env=os.environ | {"SAFE_OPS_BACKEND": "torch"}, check=True
        )


def start_up() -> None:
    """Each row compiles only what the rows above it have not."""
    table_header("a process that ends after", "with an empty cache, s", "afterwards, s")
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"SAFE_OPS_CACHE_DIR": cache, "CCACHE_DISABLE": "1"}
        for label, code in _STARTS.items():
            command, times = [sys.executable, "-c", f"import torch; {code}"], []
            for _ in range(2):
                began = time.perf_counter()
                subprocess.run(command, env=variables, capture_output=True, check=True)
                times.append(f"{time.perf_counter() - began:.1f}")
            table_row(label, *times)
