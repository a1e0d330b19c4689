"""``python -m benchmarks [PART ...]`` prints Markdown tables and draws plots."""

import argparse
import importlib
from pathlib import Path
from typing import Any

import torch

from safe_ops import __version__
from safe_ops._bench.command import heading, setting
from safe_ops._bench.timing import warm_the_heap

PARTS = (
    "ops",
    "kernels",
    "fuse",
    "sizes",
    "steps",
    "guard",
    "growth",
    "memory",
    "recompute",
    "resident",
    "no-extension",
    "start-up",
)


def _part(name: str) -> Any:
    """Each part is imported only if it runs, since ops needs nothing but torch."""
    return importlib.import_module(f"benchmarks.{name}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default"
    )
    parser.add_argument("--device", default="cpu", help="for the parts that time ops and steps")
    parser.add_argument("--seconds", type=float, default=2.0, help="spent timing each op")
    parser.add_argument("--only", default="", help="run the rows whose label holds this text")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--tiny", action="store_true", help="rehearse kernels and fuse")
    parser.add_argument("--plots", type=Path, help="the folder to draw into")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    parts, device, seconds, only = (
        options.parts or PARTS,
        options.device,
        options.seconds,
        options.only,
    )

    warm_the_heap()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    print(heading(setting(__version__, torch.device(device))))

    if "ops" in parts:
        speedups = _part("ops").run(device, seconds, not options.no_compile, only)
        if options.plots and speedups:
            label = "eager's time over this one's (more is better)"
            _part("plots").draw(speedups, label, options.plots / "speed.png", log=True)
    if "kernels" in parts:
        _part("kernels").run(device, seconds, only, options.tiny)
    if "fuse" in parts:
        _part("fusion").run(device, seconds, not options.no_compile, only, options.tiny)
    if "sizes" in parts:
        _part("sizes").run(device, seconds, only)
    if "steps" in parts:
        _part("steps").run(device, seconds, only)
    if "guard" in parts:
        _part("guard").run(device, seconds, only)
    if "growth" in parts:
        _part("growth").run(only)
    if "memory" in parts:
        shares = _part("memory").run(only)
        if options.plots and shares:
            label = "bytes kept for backward, as a share of stock's (less is better)"
            _part("plots").draw(shares, label, options.plots / "memory.png")
    if "recompute" in parts:
        points = _part("recompute").run(device, seconds, only)
        if options.plots and points:
            _part("plots").scatter(points, options.plots / "recompute.png")
    if "resident" in parts:
        _part("resident").run(only)
    if "no-extension" in parts:
        _part("processes").without_extension(seconds)
    if "start-up" in parts:
        _part("processes").start_up()


if __name__ == "__main__":
    main()
