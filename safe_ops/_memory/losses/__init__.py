"""The loss ops whose temporaries ``recompute()`` makes smaller, with stock's bits.

Each module has an op's autograd kernel, which gives None where stock's should run. Softmax needs
none: see Note [Softmax in place] in csrc/saved/softmax.h.
"""

from typing import Any

from ..._torch import hooks
from .cross_entropy import cross_entropy_loss
from .kl_div import kl_div
from .large import FEWEST_BYTES
from .picked import gather, logsumexp


def install(extension: Any) -> None:
    for kernel in (cross_entropy_loss, gather, kl_div, logsumexp):  # Each is named as its op is.
        hooks.LOSS_OPS.install(kernel.__name__, kernel, extension, FEWEST_BYTES)
