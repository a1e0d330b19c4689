"""The command line: report the state, build ahead of time, or run a script."""

import argparse
import os
import platform
import re
import sys
import warnings
from collections.abc import Sequence

import torch

from . import __version__, _build, relu
from ._kernels import backends, native
from ._run import run
from ._saved import watcher


def _self_check(device: torch.device) -> None:
    x = torch.linspace(-1, 1, 100, device=device, requires_grad=True)
    relu(x).add_(1).sum().backward()
    if x.grad is None or not torch.equal(x.grad, (x > 0).float()):
        raise RuntimeError("relu gave a wrong gradient")


def report() -> int:
    print(f"safe_ops {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"cache: {next(_build.cache_folders(), 'none')}")
    failed = False
    for kind in ("cpu", "cuda"):
        if kind == "cuda" and not torch.cuda.is_available():
            print("cuda: torch sees no GPU")
            continue
        try:
            with warnings.catch_warnings():  # The reason is printed below.
                warnings.simplefilter("ignore")
                backend = backends.backend_for(torch.device(kind))
            _self_check(torch.device(kind))
        except (RuntimeError, ValueError) as error:
            print(f"{kind}: FAILED: {error}")
            failed = True
            continue
        detail = f" with {native.load_cpu().instruction_set()}" if backend.name == "cpp" else ""
        print(f"{kind}: {backend.name}{detail} ({backend.reason}); self-check passed")
    if not failed:
        copies = "what is overwritten" if watcher.get() else "what it cannot share (no extension)"
        print(f"protect() copies {copies}")
    return int(failed)


def _build_cuda(architectures: Sequence[int]) -> None:
    try:
        print(f"cuda: {_build.obtain(_build.cuda_recipe(architectures))}")
        native.load_nvcc_build(architectures)
    except _build.BuildError as error:
        print(f"cuda: using NVRTC, because {error}")
        for architecture in sorted(set(architectures)):
            print(f"cuda: {_build.obtain(native.nvrtc_recipe(architecture))}")


def build(architectures: Sequence[int]) -> int:
    _build.forget_failures()
    try:
        print(f"cpu: {native.load_cpu().__file__}")
        print(f"guards: {watcher.load().__file__}")
        if architectures or (torch.cuda.is_available() and not torch.version.hip):
            _build_cuda(architectures or native.visible_architectures())
    except _build.BuildError as error:
        print(f"safe_ops: the build failed: {error}", file=sys.stderr)
        return 1
    return 0


def _architecture(text: str) -> int:
    if not re.fullmatch(r"\d{1,2}\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability, such as 8.0")
    return int(text.replace(".", ""))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m safe_ops", description="With no command, report versions and backends."
    )
    commands = parser.add_subparsers(dest="command")
    builder = commands.add_parser("build", help="compile the extension ahead of time")
    builder.add_argument(
        "--cuda-arch",
        nargs="+",
        type=_architecture,
        default=[],
        metavar="X.Y",
        help="also build the CUDA kernels for these GPUs; none need be present",
    )
    runner = commands.add_parser(
        "run",
        help="run a script under the patch or a guard",
        usage="%(prog)s [--patch] [--recompute] [--protect | --diagnose [--keep-going]] "
        "(SCRIPT | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    runner.add_argument("--patch", action="store_true", help="call patch() first")
    runner.add_argument("--recompute", action="store_true", help="run under recompute()")
    guards = runner.add_mutually_exclusive_group()
    for name in ("protect", "diagnose"):
        guards.add_argument(
            f"--{name}", dest="guard", action="store_const", const=name, help=f"run under {name}()"
        )
    runner.add_argument(
        "--keep-going", action="store_true", help="cure what can be cured, and list every fault"
    )
    runner.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    runner.add_argument("target", metavar="SCRIPT")
    return parser


def main(argv: list[str]) -> int:
    passed: list[str] = []
    if argv[:1] == ["run"]:  # All that follows the script is the script's, even "--".
        end = next((i for i, a in enumerate(argv) if i and not a.startswith("-")), len(argv))
        argv, passed = argv[: end + 1], argv[end + 1 :]
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command == "build":
        return build(options.cuda_arch)
    if options.command != "run":
        return report()
    if options.keep_going and options.guard != "diagnose":
        parser.error("--keep-going needs --diagnose")
    if not options.is_module and not os.path.exists(options.target):
        parser.error(f"cannot open {options.target!r}: no such file")
    return run(
        options.target,
        passed,
        is_module=options.is_module,
        patched=options.patch,
        recomputes=options.recompute,
        guard=options.guard,
        keep_going=options.keep_going,
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
