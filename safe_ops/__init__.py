"""Cure or locate PyTorch's in-place autograd errors. Only the names here are public."""

from ._backends import active_backend
from ._convert import convert, revert
from ._guard import InplaceError, StaleParameterWarning, diagnose, protect
from ._memory import memory_report
from ._patching import is_patched, patch, unpatch
from .functional import (
    add_relu,
    dropout,
    hardtanh,
    leaky_relu,
    masked_zero,
    relu,
    relu6,
    relu_dropout,
    relu_max_pool2d,
    scatter_onehot,
    threshold,
)
from .modules import (
    SafeDropout,
    SafeHardtanh,
    SafeLeakyReLU,
    SafeMaskedZero,
    SafeReLU,
    SafeReLU6,
    SafeScatterOneHot,
    SafeThreshold,
)

__version__ = "0.1.0"
__all__ = [
    "InplaceError",
    "SafeDropout",
    "SafeHardtanh",
    "SafeLeakyReLU",
    "SafeMaskedZero",
    "SafeReLU",
    "SafeReLU6",
    "SafeScatterOneHot",
    "SafeThreshold",
    "StaleParameterWarning",
    "active_backend",
    "add_relu",
    "convert",
    "diagnose",
    "dropout",
    "hardtanh",
    "is_patched",
    "leaky_relu",
    "masked_zero",
    "memory_report",
    "patch",
    "protect",
    "relu",
    "relu6",
    "relu_dropout",
    "relu_max_pool2d",
    "revert",
    "scatter_onehot",
    "threshold",
    "unpatch",
]
