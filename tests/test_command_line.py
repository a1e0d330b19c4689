import pytest

from safe_ops._torch.names import NEWEST_TESTED

from .harness import BACKENDS, ROOT, STOCK_ERROR, forked, python

SCRIPT = """\
import sys
import torch
import sibling

x = torch.ones(2, requires_grad=True)
y = getattr(torch, sys.argv[1])(x)
y += 1
y.sum().backward()
print(__name__, sys.argv[1:])
sys.exit(int(sys.argv[2]))
"""
RUN = ("-m", "safe_ops", "run")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sibling.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_report_gives_versions_backend_and_check():
    out = python("-m", "safe_ops").stdout
    assert "safe_ops 0." in out and f"cpu: {BACKENDS[0]}" in out and "self-check passed" in out


def test_report_names_a_feature_that_fails_and_a_torch_that_is_untested():
    code = """
        import sys, torch
        from safe_ops import __main__, modules
        del torch._C._storage_Use_Count
        modules.relu = lambda x, inplace: x * 1
        torch.__version__ = type(torch.__version__)("2.99.0")
        sys.exit(__main__.main([]))
    """
    out = forked(code=code, status=1, SAFE_OPS_BACKEND="torch").stdout
    assert (
        "self-check FAILED" in out
        and "self-check passed" not in out
        and "This torch is newer" in out
    )
    assert (
        "the Safe modules: FAILED: RuntimeError: its gradient" in out and "the ops: passed" in out
    )
    assert "protect() cannot run on torch 2.99.0, which lacks torch._C._storage_Use_Count" in out


def test_newest_tested_torch_is_the_one_that_is_pinned():
    assert f"torch=={NEWEST_TESTED}." in (ROOT / "requirements.txt").read_text()


def test_report_fails_on_an_unknown_backend():
    assert "no backend" in python("-m", "safe_ops", status=1, SAFE_OPS_BACKEND="fast").stdout


def test_run_keeps_arguments_and_exit_code(script):
    arguments = ["relu", "7", "--protect", "--", "-m", "--help"]
    assert python(*RUN, "--patch", script, *arguments, status=7).stdout == f"__main__ {arguments}\n"


def test_run_takes_a_module(script):
    run = python(*RUN, "--protect", "-m", "train", "tanh", "0", cwd=script.parent)
    assert run.stdout == "__main__ ['tanh', '0']\n"


def test_run_shows_the_scripts_own_traceback(script):
    error = python(*RUN, "--patch", script, "tanh", "0", status=1).stderr
    assert STOCK_ERROR in error and "runpy" not in error


def test_run_diagnoses_on_one_screen(script):
    error = python(*RUN, "--diagnose", script, "tanh", "0", status=1).stderr
    assert f"Overwritten at {script}:7" in error and "site-packages" not in error
    assert len(error.splitlines()) <= 24


def test_run_names_a_missing_script():
    assert "no such file" in python(*RUN, "absent.py", status=2).stderr


@pytest.mark.slow
def test_run_works_under_torchrun(script):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out = python(*launch, *RUN, "--protect", script, "tanh", "0").stdout
    assert out.count("['tanh', '0']") == 2


def test_keep_going_lists_the_faults_and_fails_even_if_the_script_exits_well(script):
    run = python(*RUN, "--diagnose", "--keep-going", script, "tanh", "0", status=1)
    assert "__main__" in run.stdout and f"Overwritten at {script}:7" in run.stderr
    assert "found 0 faults" in python(*RUN, "--diagnose", "--keep-going", script, "neg", "0").stderr
    assert "needs --diagnose" in python(*RUN, "--keep-going", script, status=2).stderr


def test_run_recomputes(script):
    script.write_text(
        "import torch, weakref\n"
        "x = torch.ones(2, requires_grad=True) @ torch.eye(2)\n"
        "loss = x.sin() + (y := x.exp())\n"
        "memory, y = weakref.ref(y.untyped_storage()), None\n"
        "print(memory() is None)\n"
    )
    assert [python(*RUN, *o, script).stdout for o in ([], ["--recompute"])] == ["False\n", "True\n"]
