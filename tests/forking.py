"""Gives tests clean processes without importing torch for each. It must not import safe_ops."""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path


def print_from_children(names, function):
    """Print each name with the function's result for it, as a line of JSON from a forked child."""
    for name in names:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, name
        else:
            print(json.dumps([name, function(name)]), flush=True)
            os._exit(0)


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    return context


def _run_here(code, arguments, environment, cwd, paths):
    for number, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    tempfile.tempdir = None  # It follows the environment.
    multiprocessing.set_start_method(None, force=True)
    sys.argv = ["-c", *map(str, arguments)]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    exec(compile(code, "<string>", "exec"), vars(main))


def run_forked(code, arguments, environment, cwd, timeout):
    """As ``python -c`` would, in a process that has imported torch and done nothing else.

    torch has read its own variables by then, and the interpreter does not shut down as usual.
    """
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("stdout", "stderr")]
        child = _context().Process(
            target=_run_here, args=(code, arguments, environment, cwd, paths)
        )
        child.start()
        child.join(timeout)
        child.kill()
        child.join()
        return subprocess.CompletedProcess([], child.exitcode, *(p.read_text() for p in paths))
