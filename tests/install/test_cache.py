import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from ..harness import environment, forked, python
from .compilers import NO_COMPILER, stand_in_compiler

ASK = "import safe_ops; print(safe_ops.active_backend('cpu'))"
TRAIN = """
    import torch, warnings, safe_ops
    warnings.simplefilter("always")
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    with safe_ops.patch(), safe_ops.protect():
        (safe_ops.relu(x) + x.relu().add_(1)).sum().backward()
    print(safe_ops.active_backend("cpu"), x.grad.tolist())
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFE_OPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _real_library(_clean_start):
    """Load it before the cache moves."""
    import safe_ops

    safe_ops.protect().start().stop()


def start(code=ASK, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(
        command,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_eight_processes_at_once_build_once(cache, tmp_path):
    compiler, log = stand_in_compiler(tmp_path, "sleep 3")
    processes = [start(CXX=compiler) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["cpp\n"] * 8
    assert log.read_text() == "link\n"


def test_killed_build_leaves_no_lock_and_its_folder_is_swept_once_old(cache, tmp_path):
    compiler, log = stand_in_compiler(tmp_path, "sleep 20")
    process = start(CXX=compiler)
    while not log.read_text():
        assert process.poll() is None
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    (abandoned,) = cache.glob("tmp-*")
    os.utime(abandoned, (0, 0))
    assert forked(code=ASK, CXX=stand_in_compiler(tmp_path)[0]).stdout == "cpp\n"
    assert not list(cache.glob("tmp-*"))


def test_torch_upgrade_or_damaged_library_builds_again(cache, tmp_path):
    compiler, log = stand_in_compiler(tmp_path)
    assert str(cache) in python("-m", "safe_ops", "build", CXX=compiler).stdout
    assert forked(code=ASK, **NO_COMPILER).stdout == "cpp\n"
    (library,) = cache.glob("cpu-*.so")
    library.write_text("not a library")
    upgraded = f"import torch; torch.version.git_version = 'newer'; {ASK}"
    assert [forked(code=code, CXX=compiler).stdout for code in (ASK, upgraded)] == ["cpp\n"] * 2
    assert log.read_text().count("link") == 4  # The first two are the kernels and the guards.


def test_cache_is_private_whatever_the_umask(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    home = {"SAFE_OPS_CACHE_DIR": None, "XDG_CACHE_HOME": tmp_path / "a" / "b"}
    assert forked(code=f"import os; os.umask(0o002); {ASK}", CXX=compiler, **home).stdout == "cpp\n"
    (library,) = (tmp_path / "a/b/safe_ops").glob("*.so")
    assert [folder.stat().st_mode & 0o777 for folder in library.parents[:3]] == [0o700] * 3


def test_cache_that_cannot_be_written_gives_way_to_a_private_folder(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    # Unlike a mode bit, this stops root too.
    assert forked(code=ASK, CXX=compiler, SAFE_OPS_CACHE_DIR="/proc/safe_ops").stdout == "cpp\n"
    (spare,) = tmp_path.glob("safe_ops-*")
    code = "from safe_ops._build import describe_cache; print(describe_cache())"
    report = forked(code=code, SAFE_OPS_CACHE_DIR="/proc/safe_ops").stdout
    assert report.startswith(f"{spare}, because /proc/safe_ops cannot be used")
    spare.chmod(0o777)
    run = forked(code=ASK, CXX=compiler, SAFE_OPS_CACHE_DIR="/proc/safe_ops")
    assert run.stdout == "torch\n" and "set SAFE_OPS_CACHE_DIR" in run.stderr


@pytest.mark.parametrize(
    ("variables", "cause"),
    [(NO_COMPILER, "no C++ compiler was found"), ({"CXX": "false"}, "false failed")],
)
def test_no_working_compiler_gives_one_warning_then_plain_pytorch(cache, variables, cause):
    run = forked(code=TRAIN, **variables)
    assert run.stdout == "torch [0.0, 2.0]\n"
    assert run.stderr.count("RuntimeWarning") == 1 and cause in run.stderr
    assert cause in forked(code=ASK, status=1, SAFE_OPS_BACKEND="cpp", **variables).stderr
    assert cause in python("-m", "safe_ops", "build", status=1, **variables).stderr


def test_torch_backend_compiles_nothing(cache):
    run = forked(code=TRAIN, SAFE_OPS_BACKEND="torch")
    assert run.stdout == "torch [0.0, 2.0]\n" and "safe_ops" not in run.stderr
    assert not cache.exists()


def test_guards_library_is_built_only_when_a_guard_needs_it(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    forked(code=ASK, CXX=compiler)
    assert not list(cache.glob("saved-*"))
    run = forked(code=TRAIN, **NO_COMPILER)
    assert run.stdout == "cpp [0.0, 2.0]\n" and run.stderr.count("copy every saved tensor") == 1
    forked(code=TRAIN, CXX=compiler)
    assert forked(code=TRAIN, **NO_COMPILER).stderr == ""


def test_new_compiler_builds_again_and_a_broken_one_leaves_the_old_build(cache, tmp_path):
    for version, linking, links in [
        ("1", "true", 1),
        ("1", "true", 1),
        ("2", "true", 2),
        ("3", "exit 1", 3),
    ]:
        compiler, log = stand_in_compiler(tmp_path, linking, version)
        assert forked(code=ASK, CXX=compiler).stdout == "cpp\n"
        assert log.read_text().count("link") == links


@pytest.mark.parametrize(
    ("linking", "tries"),
    [
        ("echo error: no good; exit 1", 1),
        ("echo error: no good; exit 2", 1),
        ('echo no good > "$output"; exit', 1),
        ("kill -KILL $$", 2),
    ],
)
def test_failed_build_is_remembered_until_a_build_is_asked_for(cache, tmp_path, linking, tries):
    compiler, log = stand_in_compiler(tmp_path, linking)
    runs = [forked(code=ASK, CXX=compiler) for _ in range(2)]
    assert all("error: no good" in run.stderr for run in runs) == ("error" in linking)
    assert [run.stdout for run in runs] == ["torch\n"] * 2 and log.read_text() == "link\n" * tries
    assert ("`python -m safe_ops build` tries again" in runs[1].stderr) == (tries == 1)
    python("-m", "safe_ops", "build", CXX=stand_in_compiler(tmp_path)[0])
    assert forked(code=ASK, CXX=compiler).stdout == "cpp\n"


def test_old_compiler_gets_one_line(cache, tmp_path):
    compiler = tmp_path / "old"
    compiler.write_text(
        '#!/bin/sh\n[ "$1" = -dM ] && exec echo "#define __GNUC__ 8"\necho error; exit 1'
    )
    compiler.chmod(0o755)
    last = python("-m", "safe_ops", "build", CXX=compiler, status=1).stderr.splitlines()[-1]
    assert last.endswith("is g++ 8, which is too old; set CXX to clang 16 or g++ 11, or later")


def test_failure_is_forgotten_in_time(cache, tmp_path):
    assert forked(code=ASK, CXX=stand_in_compiler(tmp_path, "exit 1")[0]).stdout == "torch\n"
    (note,) = cache.glob("failed-*")
    os.utime(note, (0, 0))
    assert forked(code=ASK, CXX=stand_in_compiler(tmp_path)[0]).stdout == "cpp\n"


def test_full_disk_is_tried_again_in_any_language(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path, "echo Fehler: kein Speicherplatz mehr; exit 1")
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)); {ASK}"
    assert forked(code=full, CXX=compiler).stdout == "torch\n"
    assert forked(code=ASK, CXX=stand_in_compiler(tmp_path)[0]).stdout == "cpp\n"


def test_library_that_is_cut_short_is_built_again(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    for command in (["-c", TRAIN.replace("\n    ", "\n")], ["-m", "safe_ops", "build"]):
        python("-m", "safe_ops", "build", CXX=compiler)
        for library in cache.glob("*.so"):
            os.truncate(library, library.stat().st_size // 2)
        assert python(*command, CXX=compiler).stderr.count("compiling") == 2


@pytest.mark.parametrize("lock", ["None", "(_ for _ in ()).throw(OSError(errno.ENOLCK, ''))"])
def test_builds_that_no_lock_keeps_apart_both_succeed(cache, tmp_path, lock):
    """The first stands for locks that hold on one node only, and the second for none."""
    compiler, log = stand_in_compiler(tmp_path, "sleep 5")
    code = f"import errno, fcntl; fcntl.lockf = lambda *_: {lock}; {ASK}"
    first = start(code, CXX=compiler)
    while not log.read_text():
        assert first.poll() is None
        time.sleep(0.05)
    second = start(code, CXX=compiler)
    assert [process.communicate()[0] for process in (first, second)] == ["cpp\n"] * 2
    assert forked(code=ASK, **NO_COMPILER).stdout == "cpp\n" and not list(cache.glob("failed-*"))


def test_wait_for_another_build_has_an_end(cache, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    forked(code=ASK, CXX=compiler)
    next(cache.glob("cpu-*.so")).unlink()
    with next(cache.glob("lock-*")).open("a") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        code = f"import safe_ops; safe_ops._build.cache._LONGEST_WAIT = 1; {ASK}"
        assert forked(code=code, CXX=compiler).stdout == "cpp\n"


@pytest.mark.parametrize("pattern", [".", "cpu-*.so"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_library_that_another_user_can_write_is_not_loaded(cache, tmp_path, pattern, mode):
    compiler, _ = stand_in_compiler(tmp_path)
    forked(code=f"import os; os.umask(0); {ASK}", CXX=compiler)
    assert forked(code=ASK, **NO_COMPILER).stdout == "cpp\n"
    (cache if pattern == "." else next(cache.glob(pattern))).chmod(mode)
    assert forked(code=ASK, **NO_COMPILER).stdout == "torch\n"
    run = forked(code=ASK, CXX=compiler)
    assert run.stdout == "cpp\n" and ("another user could write" in run.stderr) == (pattern == ".")
