"""Runs every feature as if torch never called one hook, for each hook given.

It prints the warnings and errors of each feature.
"""

import sys
import warnings

import torch

from safe_ops import _self_check
from safe_ops._torch import hooks
from tests.forking import print_from_children


def outcome(check):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        try:
            check(torch.device("cpu"))
        except Exception as error:
            return [f"{type(error).__name__}: {error}"]
    return [str(warning.message) for warning in caught]


def outcomes_without(name):
    getattr(hooks, name).install = lambda *_: None
    features = "patch", "recompute", "protect", "diagnose"
    return {feature: outcome(_self_check.CHECKS[f"{feature}()"]) for feature in features}


if __name__ == "__main__":
    print_from_children(sys.argv[1:], outcomes_without)
