"""The two tables of formulas agree, by name."""

from safe_ops._kernels import native
from safe_ops._kernels.activations import ACTIVATIONS, Activation
from safe_ops._kernels.formulas import FORMULAS

from ..harness import needs_extension


@needs_extension
def test_python_and_cpp_give_each_formula_the_same_traits():
    traits = "backward", "gate", "activation", "binary"
    wanted = {name: {t: getattr(row, t) for t in traits} for name, row in FORMULAS.items()}
    table = native.load_cpu().formulas()
    masked = {name: row for name, row in table.items() if not row["smooth"]}
    assert {name: {t: row[t] for t in traits} for name, row in masked.items()} == wanted


@needs_extension
def test_python_and_cpp_agree_on_what_can_follow_a_norm():
    table = native.load_cpu().formulas()
    found = {name: row["smooth"] for name, row in table.items() if row["follows_norm"]}
    assert found == {name: Activation(name).is_smooth() for name in ("copy", *ACTIVATIONS)}
