"""Copies and installations of the package, outside the checkout."""

import shutil

import pytest

from ..harness import ROOT, python


@pytest.fixture
def project(tmp_path):
    """A copy, since building leaves files behind."""
    copy = tmp_path / "project"
    for folder in ("safe_ops", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(source, folder, *options, **variables):
    site = folder / "site"
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        *options,
        source,
        PYTHONPATH=None,
        **variables,
    )
    return site


@pytest.fixture
def installed_wheel(project, tmp_path):
    """The folder that a wheel, built without torch, has been installed into."""
    python("-m", "build", "--wheel", project, PYTHONPATH=None)
    (wheel,) = (project / "dist").glob("safe_ops-*-py3-none-any.whl")
    return install(wheel, tmp_path)
