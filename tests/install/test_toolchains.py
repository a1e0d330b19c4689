"""Real builds, with what users have in the place of the system's g++ and libstdc++."""

import os
import subprocess

from ..harness import environment, python, require

TRAIN = """
    import sys, torch, safe_ops
    assert safe_ops.__file__.startswith(sys.argv[1]), safe_ops.__file__
    torch.set_num_threads(2)
    x = torch.linspace(-1, 1, 2**18, requires_grad=True)
    with safe_ops.protect() as guard:
        safe_ops.relu(x).exp().add_(1).sum().backward()
    assert torch.equal(x.grad, x.exp() * (x > 0)) and guard.copies[0].count == 1
    try:  # An exception must cross from our library to torch's.
        safe_ops._kernels.native.load_cpu().map("none", 0, 0, x, None, 1, x, None)
    except RuntimeError as error:
        print(error)
"""


def test_clang_builds_the_wheel_under_an_old_libstdcxx_of_condas(installed_wheel, tmp_path):
    require("clang++-16", "micromamba")
    create = ["micromamba", "create", "-y", "-q", "-p", tmp_path / "conda", "-c", "conda-forge"]
    subprocess.run([*create, "libstdcxx-ng=9"], check=True)
    variables = {
        "CXX": "clang++-16",
        "LD_PRELOAD": tmp_path / "conda" / "lib" / "libstdc++.so.6",
        "PYTHONDONTWRITEBYTECODE": 1,
        "PYTHONPATH": installed_wheel,
        "SAFE_OPS_BACKEND": "cpp",
        "SAFE_OPS_CACHE_DIR": tmp_path / "a $cache's name",
    }
    # The compiler itself needs the system's libstdc++.
    code = "    import os; del os.environ['LD_PRELOAD']" + TRAIN
    before = sorted(installed_wheel.rglob("*"))
    runs = [python(installed_wheel, code=code, cwd=tmp_path, **variables) for _ in range(2)]
    assert sorted(installed_wheel.rglob("*")) == before
    assert [run.stderr.count("compiling") for run in runs] == [2, 0]
    assert "no kernel has the formula none" in runs[1].stdout


def test_conda_forges_pytorch(tmp_path):
    """It keeps its headers, and pybind11's, in the environment's own include folder."""
    require("micromamba")
    create = ["micromamba", "create", "-y", "-q", "-p", tmp_path / "conda", "-c", "conda-forge"]
    subprocess.run([*create, "pytorch=2.14.1=cpu*", "python=3.13", "ninja"], check=True)
    programs = tmp_path / "conda" / "bin"
    run = subprocess.run(
        [programs / "python", "-m", "safe_ops"],
        env=environment(
            PATH=f"{programs}:{os.environ['PATH']}",
            SAFE_OPS_BACKEND="cpp",
            SAFE_OPS_CACHE_DIR=tmp_path / "cache",
        ),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "cpu: cpp" in run.stdout, run.stdout + run.stderr
