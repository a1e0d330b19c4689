"""The loss ops whose temporaries ``recompute()`` makes smaller, with stock's bits.

Each module has an op's autograd kernel, which gives None where stock's should run. Softmax needs
none: see Note [Softmax in place] in csrc/saved/softmax.h.
"""

from typing import Any

from ..._torch import hooks
from .cross_entropy import cross_entropy
from .kl_div import kl_div
from .large import FEWEST_BYTES
from .picked import gather, logsumexp

_KERNELS = {
    "cross_entropy_loss": cross_entropy,
    "gather": gather,
    "kl_div": kl_div,
    "logsumexp": logsumexp,
}


def install(extension: Any) -> None:
    for op, kernel in _KERNELS.items():
        hooks.LOSS_OPS.install(op, kernel, extension, FEWEST_BYTES)
