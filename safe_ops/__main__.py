"""The command line: report the state, build ahead of time, benchmark, or run a script."""

import argparse
import functools
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Sequence

import torch

from . import __version__, _build, _self_check
from ._bench import command as bench
from ._guard.protecting import Protection
from ._kernels import backends, native
from ._run.launcher import run
from ._run.process import Options
from ._saved import native as native_engine
from ._torch.names import NEWEST_TESTED, is_untested


def _gpus() -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]


def _report_on(device: torch.device) -> bool:
    """Say whether every feature works there."""
    try:
        with warnings.catch_warnings():  # The reason is printed below.
            warnings.simplefilter("ignore")
            backend = backends.backend_for(device)
    except (RuntimeError, ValueError) as error:
        print(f"{device}: FAILED: {error}")
        return False
    verdicts = {}
    for feature, check in _self_check.CHECKS.items():
        try:
            check(device)
            verdicts[feature] = "passed"
        except Exception as error:
            verdicts[feature] = f"FAILED: {type(error).__name__}: {error}"
    detail = f" with {native.load_cpu().instruction_set()}" if backend.name == "cpp" else ""
    has_passed = set(verdicts.values()) == {"passed"}
    verdict = "passed" if has_passed else "FAILED"
    print(f"{device}: {backend.name}{detail} ({backend.reason}); self-check {verdict}")
    print(*(f"  {feature}: {each}" for feature, each in verdicts.items()), sep="\n")
    return has_passed


def report() -> int:
    print(f"safe_ops {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    if is_untested():
        print(f"This torch is newer than {NEWEST_TESTED}, the newest that has been tested.")
    print(f"cache: {_build.describe_cache()}")
    passed = [_report_on(device) for device in (torch.device("cpu"), *_gpus())]
    if not _gpus():
        print("cuda: torch sees no GPU")
    if all(passed):
        is_native = Protection("allow").choose_engine() is native_engine.loaded()
        print(f"protect() copies {'what is overwritten' if is_native else 'all that is saved'}")
    return int(not all(passed))


def _build_cuda(architectures: Sequence[int]) -> None:
    try:
        print(f"cuda: {_build.obtain(_build.cuda_target(architectures))}")
        native.nvcc_library(architectures[0])
    except _build.BuildError as error:
        print(f"cuda: using NVRTC, because {error}")
        for architecture in sorted(set(architectures)):
            print(f"cuda: {_build.obtain(native.nvrtc_target(architecture))}")


def _succeeds(step: Callable[[], None]) -> bool:
    try:
        step()
    except _build.BuildError as error:
        print(f"safe_ops: the build failed: {error}", file=sys.stderr)
        return False
    return True


def _build_cpu() -> None:
    print(f"cpu: {native.load_cpu().__file__}")
    if native_engine.IS_SUPPORTED:
        print(f"guards: {native_engine.load().library}")


def build(architectures: Sequence[int]) -> int:
    _build.forget_failures()
    if not _succeeds(_build_cpu):
        return 1
    groups = [architectures]
    if not architectures:  # Each GPU is built for alone, so an old one costs no other its build.
        visible = set() if torch.version.hip else set(map(native.architecture_of, _gpus()))
        groups = [[architecture] for architecture in sorted(visible)]
    built = [_succeeds(functools.partial(_build_cuda, group)) for group in groups]
    return int(not all(built))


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
    bench.add_arguments(commands.add_parser("bench", help="time the ops against stock's"))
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
    if options.command == "bench":
        return bench.run(options, __version__)
    if options.command != "run":
        return report()
    if options.keep_going and options.guard != "diagnose":
        parser.error("--keep-going needs --diagnose")
    if not options.is_module and not os.path.exists(options.target):
        parser.error(f"cannot open {options.target!r}: no such file")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("run reaches the script through PYTHONPATH, so drop Python's -E, -I or -S")
    chosen = Options(options.patch, options.recompute, options.guard, options.keep_going)
    return run([*(["-m"] * options.is_module), options.target, *passed], chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
