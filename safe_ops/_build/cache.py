"""Where built libraries live, and how processes share the work of building one."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from .compile import Rejected, compile_recipe
from .recipes import Recipe
from .tools import BuildError, version_for

_PREBUILT = Path(__file__).resolve().parent.parent / "_prebuilt"


def cache_folders() -> Iterator[Path]:
    """The cache, and then a stand-in for when that cannot be written."""
    if chosen := os.environ.get("SAFE_OPS_CACHE_DIR"):
        yield Path(chosen).expanduser().absolute()
    else:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        if os.path.isabs(home):
            yield Path(home, "safe_ops")
    if sys.platform == "win32":
        return
    try:
        spare = Path(tempfile.gettempdir(), f"safe_ops-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        status = spare.lstat()
    except OSError:
        return
    # Code is loaded from here, so nobody else may have been able to put it there.
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    if stat.S_ISDIR(status.st_mode) and is_private:
        yield spare


def find(recipe: Recipe) -> Iterator[Path]:
    """Every built variant of a recipe. This takes no lock and needs no compiler."""
    stem = recipe.stem

    def within(folder: Path) -> list[Path]:
        try:
            return sorted(p for p in folder.iterdir() if p.name.startswith(stem))
        except OSError:
            return []

    yield from within(_PREBUILT)
    for folder in cache_folders():
        yield from within(folder)


def is_current(path: Path, recipe: Recipe) -> bool:
    """Whether a built variant may be used, and need not be made again by another compiler."""
    if path.parent == _PREBUILT or not os.access(path.parent, os.W_OK):
        return True  # It was filled ahead of time, to be used as it is.
    try:
        return path.name.endswith(recipe.filename(version_for(recipe)).rpartition("-")[2])
    except BuildError:
        return True


def _failure_of(target: Path) -> Path:
    return target.with_name(f"failed-{target.name}.txt")


def remember_failure(target: Path, error: BuildError) -> None:
    with contextlib.suppress(OSError):
        _failure_of(target).write_text(str(error))
        target.unlink(missing_ok=True)


def forget_failures() -> None:
    for folder in cache_folders():
        for note in folder.glob("failed-*.txt"):
            with contextlib.suppress(OSError):
                note.unlink()


def build_into(folder: Path, recipe: Recipe) -> Path:
    """Build beside the destination and rename, so that no one sees half a library."""
    target = folder / recipe.filename(version_for(recipe))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"tmp-{target.name}-", dir=folder) as work:
        library = compile_recipe(recipe, Path(work))
        with library.open("rb") as file:
            os.fsync(file.fileno())
        library.replace(target)
    return target


def obtain(recipe: Recipe, *, damaged: Path | None = None) -> Path:
    """The recipe's library, from the first cache that has it or can be written."""
    from filelock import FileLock  # Slow to import, and a warm start has no use for it.

    filename = recipe.filename(version_for(recipe))
    failure: OSError | None = None
    for folder in cache_folders():
        target = folder / filename
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The system drops this lock when its holder dies, so none is ever stale.
            with FileLock(folder / f"lock-{target.name}"):
                if target.exists() and target != damaged:
                    return target
                if _failure_of(target).exists():
                    reason = _failure_of(target).read_text()
                    raise BuildError(f"{reason} (as before; `python -m safe_ops build` tries again)")
                for abandoned in folder.glob(f"tmp-{target.name}-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                print(
                    f"safe_ops: compiling its {recipe.name} library for torch "
                    f"{torch.__version__}, once, into {folder}",
                    file=sys.stderr,
                    flush=True,
                )
                try:
                    return build_into(folder, recipe)
                except Rejected as error:
                    remember_failure(target, error)
                    raise
        except (OSError, NotImplementedError) as error:  # The latter: no file locks.
            failure = OSError(f"{folder}: {error}")
    raise BuildError(f"no cache can be written ({failure}); set SAFE_OPS_CACHE_DIR")
