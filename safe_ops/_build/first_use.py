"""Lets the work of a first use be done once, whatever else the process is doing."""

import _thread
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
# Held while a library is built, loaded or checked.
lock = threading.RLock()


def make_fork_wait() -> None:
    """A child would inherit work that is half done, and a lock that nobody will release.

    The handler that is registered last runs first, so call this again after registering one that
    takes a lock which a first use may need.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


make_fork_wait()


_thread_state = threading.local()


def is_running() -> bool:
    """Whether this thread is doing the work of a first use."""
    return getattr(_thread_state, "is_running", False)


def on_new_thread(work: Callable[[], T]) -> T:
    """Run work free of the caller's modes, hooks, autocast and transforms, and wait for it."""
    errors: list[BaseException] = []
    results: list[T] = []
    done = threading.Event()

    def run() -> None:
        try:
            _thread_state.is_running = True
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            _thread_state.is_running = False
            done.set()

    try:  # Unlike a Thread, this is hidden from whatever wraps the program's own threads.
        _thread.start_new_thread(run, ())
    except RuntimeError:  # Python is shutting down, or the system allows no more threads.
        with torch.inference_mode(False), torch.enable_grad():
            run()
    done.wait()
    if errors:
        raise errors.pop()
    return results[0]
