"""Every Python sample in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re

import pytest

import safe_ops

from .harness import BACKENDS, ROOT, python

PAGES = [p for where in ("", "docs/", "safe_ops/*/") for p in sorted(ROOT.glob(f"{where}*.md"))]
NEEDS_LIBRARIES = "trainers.md"  # tests/models/test_recipes.py runs its samples.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p.name != NEEDS_LIBRARIES],
    ids=lambda page: page.name,
)
def test_python_samples_run_in_order(page, tmp_path):
    (tmp_path / "sample.py").write_text("\n".join(blocks(page, "python")))
    python("sample.py", cwd=tmp_path, SAFE_OPS_BACKEND=BACKENDS[0])


def test_docstring_examples():
    attempted = 0
    for found in pkgutil.walk_packages(safe_ops.__path__, "safe_ops."):
        if "triton" not in found.name:
            results = doctest.testmod(importlib.import_module(found.name))
            assert not results.failed, found.name
            attempted += results.attempted
    assert attempted > 25


@each_page
def test_links_and_make_targets_exist(page):
    text, makefile = page.read_text("utf-8"), (ROOT / "Makefile").read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = (
            re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        )
        anchors = {
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        }
        assert not anchor or anchor in anchors, anchor
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in makefile, target


def test_api_page_covers_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in safe_ops.__all__ if not re.search(rf"`{name}\b", text)] == []
