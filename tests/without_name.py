"""Runs every feature as if torch lacked one name, for each name given, and prints the errors.

The name is misspelt in the package's source as it is imported, since torch needs it itself.
"""

import functools
import importlib.machinery
import re
import sys
import warnings
from pathlib import Path

import torch

from tests.forking import print_from_children


def misspell(name):
    loader = importlib.machinery.SourceFileLoader
    get_code = loader.get_code

    def misspelt(self, module):
        if not module.startswith("safe_ops._torch."):
            return get_code(self, module)
        source = re.sub(rf"\b{name}\b", f"{name}_gone", Path(self.path).read_text())
        return compile(source, self.path, "exec")

    loader.get_code = misspelt


def in_place():
    import safe_ops

    x = torch.tensor([[-1.0, 2.0]], requires_grad=True)
    for hidden in (x.clone(), x.clone()[0], x.clone().t()):
        assert safe_ops.SafeReLU(inplace=True)(hidden) is hidden
        assert torch.autograd.grad(hidden.add_(1).sum(), x)[0].tolist() == [[0, 1]]
    for refused in (x, x.clone().chunk(2, 1)[0]):
        try:
            safe_ops.relu(refused, inplace=True)
        except RuntimeError:
            assert refused[0, 0] == -1
        else:
            raise AssertionError("a write that stock refuses was made")


def errors_without(name):
    misspell(name)
    from safe_ops import _self_check

    errors = {}
    checks = {
        name: functools.partial(check, torch.device("cpu"))
        for name, check in _self_check.CHECKS.items()
        if "compile" not in name
    }
    for feature, check in {**checks, "in place": in_place}.items():
        try:
            check()
        except Exception as error:
            errors[feature] = f"{type(error).__name__}: {error}"
    return errors


if __name__ == "__main__":
    import torch._dynamo  # Each child would take a second to.

    warnings.simplefilter("error", RuntimeWarning)
    warnings.filterwarnings("ignore", ".*recompute.* because it needs the C")
    print_from_children(sys.argv[1:], errors_without)
