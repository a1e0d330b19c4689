"""``python -m safe_ops run`` runs a script as Python does, and covers all that it starts."""

import signal
import subprocess
import sys
import textwrap

import pytest

from .harness import environment, needs_posix, python

pytestmark = pytest.mark.slow
RUN = ("-m", "safe_ops", "run")
AS_PYTHON = """
    import atexit, os, pickle, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    import tabnanny, sitecustomize, argparse as mine
    del sys.modules["argparse"], sys.path[0]
    import torch
    class Config: pass
    atexit.register(lambda: print(len(pickle.dumps(Config()))))
    print(__file__, sys.argv, torch.get_num_threads(), mine.IS_MINE, sitecustomize.IS_MINE)
    print(sys.flags.dont_write_bytecode, sys.warnoptions, sys.path, type(torch.__loader__), "é")
"""
TRAIN = """
    import concurrent.futures, multiprocessing, subprocess, sys, threading

    def train():
        import torch
        x, weight = torch.ones(1, requires_grad=True), torch.full((1,), 2.0)
        loss = (x * weight).sum()
        weight.data.mul_(5)
        loss.backward()
        print("gradient", x.grad.item(), flush=True)

    def finish(worker):
        worker.start()
        worker.join()

    if __name__ == "__main__" and sys.argv[1:]:
        train()
    elif __name__ == "__main__":
        finish(threading.Thread(target=train))  # It is the first to import torch.
        train()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(train).result()
        for method in {"spawn", multiprocessing.get_all_start_methods()[0]}:
            finish(multiprocessing.get_context(method).Process(target=train))
        subprocess.run([sys.executable, __file__, "as Lightning does"])
"""
WORKERS = 5 + (sys.platform == "linux")


def script(folder, source):
    path = folder / "my train.py"
    path.write_bytes(textwrap.dedent(source).replace("\n", "\r\n").encode("utf-8-sig"))
    return path


@pytest.mark.parametrize("option", ["--patch", "--diagnose"])
def test_script_cannot_tell(tmp_path, option):
    (tmp_path / "site").mkdir()
    for path in ("argparse.py", "site/sitecustomize.py"):
        (tmp_path / path).write_text("IS_MINE = True")
    name = str(script(tmp_path, AS_PYTHON).relative_to(tmp_path.parent))
    path = [str(tmp_path / "site"), environment()["PYTHONPATH"]]
    options = {
        "cwd": tmp_path.parent,
        "PYTHONPATH": (";" if sys.platform == "win32" else ":").join(path),
    }
    plain = python("-W", "ignore", "-B", name, "a b", **options)
    ours = python("-W", "ignore", "-Bm", *RUN[1:], option, name, "a b", **options)
    assert ours.stdout == plain.stdout and " 1 True True" in ours.stdout


def test_threads_and_child_processes_are_protected(tmp_path):
    assert python(*RUN, "--protect", script(tmp_path, TRAIN)).stdout == "gradient 2.0\n" * WORKERS


def test_their_faults_are_counted(tmp_path):
    run = python(*RUN, "--diagnose", "--keep-going", script(tmp_path, TRAIN), status=1)
    assert run.stderr.count("found 1 fault.") == 1 and f"met {WORKERS} times" in run.stderr


def test_fault_that_ends_only_a_thread_fails_the_run(tmp_path):
    source = TRAIN.partition("        train()\n        with")[0]
    assert "found 1 fault." in python(*RUN, "--diagnose", script(tmp_path, source), status=1).stderr


def test_flag_that_would_leave_the_script_uncovered_is_refused(tmp_path):
    root = environment()["PYTHONPATH"]
    assert "drop Python's -E" in python("-E", *RUN, script(tmp_path, ""), cwd=root, status=2).stderr


@needs_posix
@pytest.mark.parametrize("option", ["--protect", "--diagnose"])
def test_script_gets_the_launchers_signals(tmp_path, option):
    source = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        print(flush=True)
        for _ in range(600):  # A signal that comes just before a sleep waits for its end.
            time.sleep(0.1)
    """
    command = [sys.executable, *RUN, option, script(tmp_path, source)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 9


def test_stocks_error_points_to_diagnose(tmp_path):
    source = "import torch; torch.ones((), requires_grad=True).exp().add_(1).backward()"
    stderr = python(*RUN, "--patch", script(tmp_path, source), status=1).stderr
    assert "expected version" in stderr and stderr.rstrip().endswith("run --diagnose`.")
