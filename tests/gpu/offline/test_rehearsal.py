"""make gpu-check, with the CPU in the GPU's place."""

import sys

from benchmarks import kernels

from ...harness import ROOT, python
from .. import check


def test_every_part_runs_or_says_that_it_did_not(tmp_path):
    python("-m", "tests.gpu.check", "--rehearse", "--report", tmp_path / "report.md", cwd=ROOT)
    report = (tmp_path / "report.md").read_text()
    assert report.count("| passed |") >= 6 and "FAILED" not in report
    assert f"| side streams and graphs | {check.NOT_RUN} |" in report
    for row in ("relu, chain of 8, 2^10", "squeezenet1_1", "8 x Linear(64, 64) and ReLU, batch 32"):
        assert f"| {row} |" in report
    for row in (*kernels.NORMS, *kernels.OPS, "resnet50, channels-last", "detector, channels-last"):
        assert f"| {row}" in report
    assert "stock wins up to" in report and "| batch norm and ReLU, channels-last |" in report


def test_part_may_outlast_its_limit_in_a_rehearsal(tmp_path):
    slow = check.Part("slow", [sys.executable, "-c", "import time; time.sleep(2)"], 1)
    assert check.run([[slow]], tmp_path / "report.md", "heading", has_limits=False)


def test_failure_is_shown_and_kept_though_its_part_is_then_killed(tmp_path, capfd):
    tests = tmp_path / "test_two.py"
    tests.write_text(
        "import signal\n"
        "def test_a(): raise KeyError(42)\n"
        "def test_b(): signal.raise_signal(signal.SIGKILL)"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.gpu.failures", str(tests)]
    part = check.Part("two", command, check.LIMIT)
    assert not check.run([[part]], tmp_path / "report.md", "heading")
    report = (tmp_path / "report.md").read_text()
    assert "two | FAILED" in report and "KeyError: 42" in report
    assert "KeyError: 42" in capfd.readouterr().out


def test_correctness_comes_before_timing():
    names = [part.name for stage in check.plan(rehearse=False) for part in stage]
    assert names.index("guards and compiler") < names.index("ops timed on cuda")


def test_goes_on_after_a_part_that_fails_or_hangs(tmp_path):
    def part(name, code, seconds=check.LIMIT):
        return check.Part(name, [sys.executable, "-c", code], seconds)

    stages = [
        [part("fails", "raise KeyError"), part("hangs", "import time; time.sleep(60)", 1)],
        [check.Part("absent", ["no-such-program"], 1), part("works", "print('all well')")],
    ]
    assert not check.run(stages, tmp_path / "report.md", "heading")
    report = (tmp_path / "report.md").read_text()
    for text in (
        "fails | FAILED",
        "hangs | TIMED OUT",
        "absent | FAILED",
        "works | passed",
        "KeyError",
        "all well",
    ):
        assert text in report
