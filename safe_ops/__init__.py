"""Cure or locate PyTorch's in-place autograd errors. Only the names here are public."""

from ._backends import active_backend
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
