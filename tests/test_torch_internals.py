"""torch's private names: all in one module, and each still where that module expects."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

from safe_ops import _torch_internals as internals

SOURCE = Path(internals.__file__)
TREE = ast.parse(SOURCE.read_text())
DOTTED = sorted(
    {
        name
        for node in ast.walk(TREE)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"(torch|forward_ad)(\.\w+)+", name := ast.unparse(node))
    }
)


def _owners():
    """Objects on which _torch_internals.py looks up the rest of its private names."""
    x = torch.ones(2, 2, requires_grad=True)
    op = torch.ops.aten.relu.default
    norm = torch.nn.functional.batch_norm(x, None, None, training=True).grad_fn
    library = torch.library.Library("aten", "IMPL")
    nodes = x.exp().grad_fn, norm
    torch_c = torch._C._autograd, torch._C._dynamo.eval_frame
    return [x, x.untyped_storage(), op, library, torch.nn.ReLU(), *nodes, *torch_c]


@pytest.mark.parametrize("name", DOTTED)
def test_dotted_name_has_not_moved(name):
    root, *path = name.split(".")
    functools.reduce(getattr, path, getattr(internals, root))


@pytest.mark.parametrize(
    "name",
    sorted(
        set(re.findall(r'[."](_[a-zA-Z]\w+)', SOURCE.read_text()))
        - {part for name in DOTTED for part in name.split(".")}
        - {"_python_dispatch", "_functorch", "_library", *internals.ADAPTIVE_AVERAGE_POOLS}
    ),
)
def test_attribute_has_not_moved(name):
    assert any(hasattr(owner, name) for owner in _owners())


@pytest.mark.parametrize("path", internals.EARLY_BUMPERS)
def test_source_file_has_not_moved(path):
    assert (Path(torch.__file__).parent / path).exists()


def test_no_other_module_uses_a_private_name_of_torch():
    for path in set(SOURCE.parent.rglob("*.py")) - {SOURCE}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[^_]", node.attr):
                assert ast.unparse(node.value) in ("self", "sys"), f"{path}:{node.lineno}"
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"torch[\w.]*\._", ast.unparse(node)), f"{path}:{node.lineno}"
