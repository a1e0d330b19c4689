"""Each way to install gives the native kernels, outside the checkout."""

import subprocess

import pytest

from ..harness import python
from .compilers import NO_COMPILER, stand_in_compiler
from .conftest import install

CHECK = """
    import sys, torch, safe_ops
    assert safe_ops.__file__.startswith(sys.argv[1]), safe_ops.__file__
    assert safe_ops.active_backend("cpu") == "cpp"
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    safe_ops.relu(x).add_(1).sum().backward()
    assert x.grad.tolist() == [0, 1]
"""


def check(site, **variables):
    before = sorted(site.rglob("*"))
    run = python(
        site, code=CHECK, cwd=site.parent, PYTHONPATH=site, PYTHONDONTWRITEBYTECODE=1, **variables
    )
    assert sorted(site.rglob("*")) == before  # So a read-only install works as well.
    return run


def test_wheel_built_without_torch_compiles_on_first_use(installed_wheel, tmp_path):
    """A real compiler builds this wheel's sources in test_toolchains.py."""
    site, cache = installed_wheel, tmp_path / "cache"
    assert (site / "safe_ops" / "py.typed").exists()
    compiler, _ = stand_in_compiler(tmp_path)
    assert check(site, SAFE_OPS_CACHE_DIR=cache, CXX=compiler).stderr.count("compiling") == 1
    assert "compiling" not in check(site, SAFE_OPS_CACHE_DIR=cache, **NO_COMPILER).stderr


@pytest.mark.parametrize("kind", ["folder", "git", "sdist"])
def test_other_sources(project, tmp_path, kind):
    source = project
    if kind == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        source = f"git+{project.as_uri()}"
    if kind == "sdist":
        python("-m", "build", "--sdist", project, PYTHONPATH=None)
        (source,) = (project / "dist").iterdir()
    # The same sources have the same key, so this finds the checkout's own build.
    check(install(source, tmp_path), **NO_COMPILER)


def test_build_with_torch_present_needs_no_compiler_later(project, tmp_path):
    compiler, _ = stand_in_compiler(tmp_path)
    site = install(project, tmp_path, "--no-build-isolation", CXX=compiler)
    check(site, SAFE_OPS_CACHE_DIR=tmp_path / "empty", **NO_COMPILER)
