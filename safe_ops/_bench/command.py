"""The arguments of ``bench``, and its table."""

import argparse
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from .._kernels import backends
from .cases import CASES
from .measure import Disagreement, Figures, measure
from .tables import table_header, table_row

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_SECONDS = 0.6


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive whole number")
    return int(text)


def _op(text: str) -> str:
    if text not in CASES:
        raise argparse.ArgumentTypeError(f"{text!r} is no op. Use any of {', '.join(CASES)}")
    return text


def _device(text: str) -> torch.device:
    try:
        sample = torch.ones(1, device=text)
        sample.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used: {reason}") from error
    return sample.device


def _writable(text: str) -> Path:
    """A bad path should not cost a whole run."""
    try:
        Path(text).open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ops", nargs="*", type=_op, metavar="OP", help=f"of {', '.join(CASES)}; all by default"
    )
    parser.add_argument("--shape", nargs="+", type=_size, metavar="N", help="of the input")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32")
    parser.add_argument("--device", type=_device, metavar="NAME", help="a GPU if there is one")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument(
        "--json", type=_writable, metavar="FILE", help="write the same figures here"
    )


def setting(version: str, device: torch.device) -> dict[str, str]:
    """What a figure depends on."""
    hardware = str(device)
    if device.type == "cuda":
        hardware += f", {torch.cuda.get_device_name(device)}"
    elif device.type == "cpu":
        capability, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        hardware += f", {platform.machine()} with {capability}, {threads} threads"
    return {
        "safe_ops": version,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
        "device": hardware,
        "backend": backends.active_backend(device),
    }


def heading(facts: dict[str, Any]) -> str:
    return "; ".join(f"{name} {value}" for name, value in facts.items())


def _columns(figures: Figures, has_host: bool) -> dict[str, float]:
    forward, both = figures.forward, figures.both
    columns = {
        "forward, ms": forward["safe_ops"].total * 1e3,
        "forward, speedup": forward["eager"].total / forward["safe_ops"].total,
        "with backward, ms": both["safe_ops"].total * 1e3,
        "with backward, speedup": both["eager"].total / both["safe_ops"].total,
    }
    if (speedup := figures.speedup("torch.compile")) is not None:
        columns["torch.compile's speedup"] = speedup
    if has_host:
        columns |= {
            "host, µs": both["safe_ops"].host * 1e6,
            "eager's host, µs": both["eager"].host * 1e6,
        }
    return columns | {
        "share of a copy's bandwidth": figures.bandwidth_share,
        "bytes saved": figures.saved_bytes["safe_ops"],
        "eager's bytes saved": figures.saved_bytes["eager"],
    }


def _print(rows: dict[str, dict[str, float]], problems: dict[str, str]) -> None:
    if rows:
        table_header("op", *next(iter(rows.values())))
        for op, row in rows.items():
            table_row(
                op, *(f"{cell:,}" if isinstance(cell, int) else cell for cell in row.values())
            )
        print("\nA speedup is eager's time over ours. The bytes are those saved for backward.")
    for op, problem in problems.items():
        print(f"\n{op} was not timed: {problem}")


def run(options: argparse.Namespace, version: str) -> int:
    """Exits with 1 if a result is wrong, or if an op that was named cannot run."""
    device = options.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = options.shape or [32 if device.type == "cpu" else 256, 64, 32, 64]
    facts = {**setting(version, device), "shape": shape, "dtype": options.dtype}
    names, rows, problems, status = list(dict.fromkeys(options.ops or CASES)), {}, {}, 0
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        try:
            x = torch.randn(shape, dtype=getattr(torch, options.dtype), device=device)
            figures = measure(CASES[name], x, _SECONDS, compiled=options.compile)
            rows[name] = _columns(figures, has_host=device.type != "cpu")
        except (Disagreement, RuntimeError, ValueError, IndexError) as error:
            problems[name] = str(error).partition("\n")[0]
            status |= bool(options.ops) or isinstance(error, Disagreement)
    print(heading(facts))
    _print(rows, problems)
    if options.json:
        text = json.dumps({**facts, "ops": rows, "not timed": problems}, indent=2)
        options.json.write_text(text + "\n", encoding="utf-8")
    return int(status or not rows)
