"""The two tables of formulas agree, by name."""

from safe_ops._kernels import native
from safe_ops._kernels.formulas import FORMULAS

from ..harness import needs_extension


@needs_extension
def test_python_and_cpp_give_each_formula_the_same_traits():
    traits = "backward", "gate", "activation", "binary"
    wanted = {name: {t: getattr(row, t) for t in traits} for name, row in FORMULAS.items()}
    assert native.load_cpu().formulas() == wanted
