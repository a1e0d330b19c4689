"""Where built libraries live, and how processes share the work of building one.

A library is built in a folder of its own, and then renamed into the cache under a name that ends
with a digest of its bytes. So no build can harm another, and a damaged file shows before it is
loaded. The lock only saves work.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from .compile import Rejected, compile_target
from .targets import Target
from .tools import BuildError, version_for

_PREBUILT = Path(__file__).resolve().parent.parent / "_prebuilt"
# These are in seconds. A failure can have a passing cause that nothing shows, such as a compiler
# whose child was killed for lack of memory, so it is not remembered for good.
_LONGEST_WAIT = 600
_FAILURE_LASTS = 3600
_ABANDONED_AFTER = 24 * 3600


def cache_folders() -> Iterator[Path]:
    """The cache, and then a stand-in for when that cannot be used."""
    if chosen := os.environ.get("SAFE_OPS_CACHE_DIR"):
        yield Path(os.path.realpath(os.path.expanduser(chosen)))
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        if os.path.isabs(home):
            yield Path(os.path.realpath(os.path.join(home, "safe_ops")))
    if sys.platform != "win32":
        with contextlib.suppress(FileNotFoundError):  # There may be no temporary directory.
            yield Path(tempfile.gettempdir(), f"safe_ops-{os.getuid()}")


def _require_trusted(path: Path) -> None:
    """Code is loaded from here, so nobody but this user and root may be able to put it there."""
    status = path.lstat()
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or stat.S_ISLNK(status.st_mode)
    if is_open or status.st_uid not in (0, os.geteuid()):
        raise PermissionError(f"another user could write {path}")


def _make(folder: Path) -> None:
    """Whatever the umask, nobody else may write a folder of ours, or a parent that we make.

    Others may read one that was chosen, since root can fill it for them.
    """
    if not folder.parent.exists():
        _make(folder.parent)
    folder.mkdir(0o755 if os.environ.get("SAFE_OPS_CACHE_DIR") else 0o700, exist_ok=True)


def describe_cache() -> str:
    """The folder that builds go to, and why that is not an earlier choice."""
    failures = []
    for folder in cache_folders():
        try:
            _make(folder)
            _require_trusted(folder)
            if not (os.access(folder, os.W_OK) or any(_libraries(folder, "cpu-"))):
                raise PermissionError("it cannot be written")
        except OSError as error:
            failures.append(f"{folder} cannot be used ({error})")
        else:
            return ", because ".join([str(folder), *failures])
    return ", because ".join(["none", "; ".join(failures)])


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _libraries(folder: Path, prefix: str) -> Iterator[Path]:
    """Those of this prefix that are whole, and can be trusted."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.name.startswith(prefix))
    except OSError:
        return
    for path in paths:
        with contextlib.suppress(OSError):
            if folder != _PREBUILT:
                _require_trusted(folder)
                _require_trusted(path)
            if path.stem.endswith(_digest(path)):
                yield path


def find(target: Target) -> Iterator[Path]:
    """Every built variant of a target. This takes no lock and needs no compiler."""
    stem = target.stem
    yield from _libraries(_PREBUILT, stem)
    for folder in cache_folders():
        yield from _libraries(folder, stem)


def is_current(path: Path, target: Target) -> bool:
    """Whether a built variant may be used, and need not be made again by another compiler."""
    if path.parent == _PREBUILT or not os.access(path.parent, os.W_OK):
        return True  # It was filled ahead of time, to be used as it is.
    try:
        return target.label(version_for(target)).rpartition("-")[2] in path.name
    except BuildError:
        return True


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return float("inf")


def _remember_failure(folder: Path, label: str, error: BuildError) -> None:
    with contextlib.suppress(OSError):
        (folder / f"failed-{label}.txt").write_text(str(error), "utf-8")


def discard(library: Path, error: BuildError) -> None:
    """Take out a new build that does not load, and remember why."""
    _remember_failure(library.parent, library.stem.rpartition("-")[0], error)
    with contextlib.suppress(OSError):
        library.unlink()


def forget_failures() -> None:
    for folder in cache_folders():
        for note in folder.glob("failed-*.txt"):
            with contextlib.suppress(OSError):
                note.unlink()


def build_into(folder: Path, target: Target) -> Path:
    label = target.label(version_for(target))
    _make(folder)
    with tempfile.TemporaryDirectory(prefix=f"tmp-{label}-", dir=folder) as work:
        library = compile_target(target, Path(work))
        library.chmod(0o755)
        with library.open("rb") as file:
            os.fsync(file.fileno())
        return library.replace(folder / f"{label}-{_digest(library)}{library.suffix}")


@contextlib.contextmanager
def _taking_turns(path: Path) -> Iterator[None]:
    """Wait for another process's build, unless there are no locks or it takes too long.

    The system drops this kind of lock when its holder dies, and no forked child inherits it.
    """
    import fcntl  # Windows has none, and builds nothing.

    deadline = time.monotonic() + _LONGEST_WAIT
    with path.open("a") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                time.sleep(0.1)
                continue
            except OSError:
                pass  # The file system has no locks.
            break
        yield


def _obtain_in(folder: Path, target: Target, unfit: Path | None, reason: str) -> Path:
    label = target.label(version_for(target))
    _make(folder)
    _require_trusted(folder)
    with _taking_turns(folder / f"lock-{label}"):
        for library in _libraries(folder, label):
            if library != unfit:
                return library
        if _age(note := folder / f"failed-{label}.txt") < _FAILURE_LASTS:
            cause = note.read_text("utf-8")
            raise BuildError(f"{cause} (as before; `python -m safe_ops build` tries again)")
        for work in folder.glob("tmp-*"):  # A younger one may be another machine's.
            if _age(work) > _ABANDONED_AFTER:
                shutil.rmtree(work, ignore_errors=True)
        print(
            f"safe_ops: compiling its {target.name} library for torch {torch.__version__}, "
            f"once, into {folder}{reason and f', because {reason}'}",
            file=sys.stderr,
            flush=True,
        )
        try:
            return build_into(folder, target)
        except Rejected as error:
            _remember_failure(folder, label, error)
            raise


def obtain(target: Target, *, unfit: Path | None = None) -> Path:
    """The target's library, from the first cache that has it or can be written.

    ``unfit`` is a build that has been found not to load.
    """
    failures: list[str] = []
    for folder in cache_folders():
        try:
            return _obtain_in(folder, target, unfit, "; ".join(failures))
        except OSError as error:
            failures.append(f"{folder} cannot be used ({error})")
    raise BuildError(f"no cache can be written: {'; '.join(failures)}; set SAFE_OPS_CACHE_DIR")
