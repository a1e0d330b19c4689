"""``make gpu-check``: all that needs a GPU, into one report."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from . import failures

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 1500  # Seconds, for all stages together.
NOT_RUN = "collected, but not run"


class Part(NamedTuple):
    name: str
    command: list
    seconds: float
    variables: tuple = ()


def plan(rehearse):
    """Stages that follow one another. The parts of a stage run side by side."""
    device, backends = (
        ("cpu", ["cpp", "triton"]) if rehearse else ("cuda", ["cuda", "nvrtc", "triton"])
    )
    python = [sys.executable, "-m"]
    # A rehearsal collects every test, but runs a sample: make test runs them all.
    sample = ["-k", "relu6 and not float"] if rehearse else []
    unrehearsed = ["--collect-only"] if rehearse else []
    workers = ["-n", "4"] if importlib.util.find_spec("xdist") and not rehearse else []

    def tests(name, backend, seconds, *arguments, prefix=(), **variables):
        variables.update(SAFE_OPS_TEST_DEVICE=device, SAFE_OPS_TEST_BACKENDS=backend)
        command = [*prefix, *python, "pytest", "-q", "--tb=short", "-rN", "-p", "no:cacheprovider"]
        command += ["-p", "tests.gpu.failures"]
        return Part(name, [*command, *arguments], seconds, tuple(variables.items()))

    def benchmark(backend, *options, part="ops", only="", seconds=70):
        size = ["--only", only, "--seconds", "0.2"]
        if rehearse:
            size = ["--only", only or "8, 2^10" * (part == "ops"), "--seconds", "0"]
            size += ["--no-compile", "--tiny"]
        variables = {"SAFE_OPS_BACKEND": backend, "TRITON_INTERPRET": str(int(rehearse))}
        command = [*python, "benchmarks", part, "--device", device, *size, *options]
        name = f"{part} timed on {backend} {only}".strip()
        return Part(name, command, seconds, tuple(variables.items()))

    suite = [
        "tests/ops",
        "tests/fusion",
        "tests/kernels/test_backends.py",
        "tests/memory/test_neighbours.py",
    ]
    if not importlib.util.find_spec("expecttest"):  # PyTorch's samples import it.
        suite.append("--ignore=tests/ops/test_opinfo.py")
    both = " ".join(backends)
    huge = ["tests/ops/test_memory.py", "-k", "past_two", *unrehearsed]
    whole_steps = [f"tests/gpu/test_{name}_steps.py" for name in ("fused", "recomputed", "guarded")]
    checks = [
        *(tests(f"op suite on {b}", b, 230, *suite, *sample, *workers) for b in backends),
        tests("side streams and graphs", both, 230, "tests/gpu/test_device.py", *unrehearsed),
        tests("guards and compiler", backends[0], 230, "tests/gpu/test_training.py", *unrehearsed),
        tests(
            "loss and dropout",
            backends[0],
            230,
            "tests/memory/test_loss.py",
            "tests/memory/test_sources.py",
            "-k",
            "not mapped and not freed",
            *unrehearsed,
        ),
        tests("whole steps", backends[0], 230, *whole_steps, *unrehearsed),
        tests("past 2^31 elements", both, 230, *huge, SAFE_OPS_TEST_HUGE="1"),
    ]
    if not rehearse and (sanitizer := shutil.which("compute-sanitizer")):
        checks.append(
            tests(
                "compute-sanitizer",
                "cuda",
                230,
                "tests/kernels/test_backends.py",
                # It would stop in one of stock's kernels.
                prefix=[sanitizer, "--error-exitcode", "1", "--kernel-name", "kns=safe_ops"],
                PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            )
        )
    guards = [sys.executable, "-c", "import safe_ops._saved.native as w; w.load()"]
    builds = [
        Part("build and self-check", [*python, "safe_ops"], 150),
        Part("guards' build", guards, 150),
    ]
    if not rehearse:
        builds.append(
            Part("NVRTC's build", builds[0].command, 150, (("SAFE_OPS_BACKEND", "nvrtc"),))
        )
    # The benchmarks have the GPU to themselves. They come last, as a figure for wrong code is void.
    timings = [
        benchmark(backends[0], only="2^26"),
        benchmark(backends[0], part="kernels"),
        *(benchmark(b, "--no-compile") for b in backends),
    ]
    timings = timings[rehearse:]
    timings.append(
        benchmark(backends[0], part="sizes", only="ReLU, channels-last" if rehearse else "channels")
    )
    if importlib.util.find_spec("torchvision"):
        rows = {
            "steps": "resnet18",
            "guard": "resnet18",
            "recompute": "ResNet-50",
        }
        if rehearse:  # These are the rows that a CPU finishes soonest.
            rows = {"steps": "squeezenet", "guard": "Linear", "recompute": "host"}
        timings += [benchmark(backends[0], "--no-compile", part=p, only=rows[p]) for p in rows]
        # The default compiler takes up to a minute for each model.
        timings.append(benchmark(backends[0], part="fuse", only="channels-last", seconds=700))
    return [builds, checks, *([timing] for timing in timings)]


def _follow(name, output, lines):
    """Keep a part's output, and show each failure at once."""
    for line in output:
        lines.append(line)
        if line.startswith(failures.PREFIX):
            print(f"{name}: {line}", end="", flush=True)


def run_part(part, deadline):
    """With no deadline, the part's own limit does not apply either."""
    start, environment = time.monotonic(), {**os.environ, **dict(part.variables)}
    try:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    except OSError as error:
        return "FAILED", 0, str(error)
    lines = []
    reader = threading.Thread(target=_follow, args=(part.name, process.stdout, lines))
    reader.start()
    try:
        process.wait(deadline and max(1, min(part.seconds, deadline - start)))
        success = NOT_RUN if "--collect-only" in part.command else "passed"
        verdict = "FAILED" if process.returncode else success
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    reader.join()
    return verdict, time.monotonic() - start, "".join(lines)


def run(stages, report, heading, has_limits=True):
    """Say whether every part passed. The report is rewritten after each stage."""
    deadline, results = time.monotonic() + LIMIT if has_limits else None, {}
    report.parent.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        with ThreadPoolExecutor(len(stage)) as pool:
            outcomes = pool.map(lambda part: run_part(part, deadline), stage)
            results.update(zip((part.name for part in stage), outcomes, strict=True))
        rows = [f"| {name} | {r[0]} | {r[1]:.0f} |" for name, r in results.items()]
        logs = [f"\n## {name}\n\n```\n{r[2][-40_000:].strip()}\n```" for name, r in results.items()]
        header = [f"# {heading}", "", "| part | result | seconds |", "|---|---|---|"]
        report.write_text("\n".join([*header, *rows, *logs, ""]))
        print(*rows[-len(stage) :], sep="\n", flush=True)
    print(f"report: {report}")
    return all(verdict in ("passed", NOT_RUN) for verdict, _, _ in results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="let the CPU stand in")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    parser.add_argument("--only", default="", help="after the builds, run the parts so named")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; --rehearse runs on the CPU")
    hardware = "a rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    heading = f"GPU check: {hardware}, torch {torch.__version__}"
    needs = "pytest", "hypothesis", "expecttest", "numpy", "torchvision", "diffusers"
    absent = [name for name in needs if not importlib.util.find_spec(name)]
    absent += ["compute-sanitizer"] * (not shutil.which("compute-sanitizer"))
    if absent:
        heading += f"\n\nNot on this machine: {', '.join(absent)}."
    # The limits share out a GPU's time. A rehearsal must pass however slow or busy its CPU is.
    has_limits = not options.rehearse
    builds, *stages = plan(options.rehearse)
    chosen = ([part for part in stage if options.only in part.name] for stage in stages)
    return int(not run([builds, *filter(None, chosen)], options.report, heading, has_limits))


if __name__ == "__main__":
    sys.exit(main())
