"""What every backend provides. csrc/kernels/kernels.h gives the same contract in full.

Only the native backends also have max pooling and the fused norms.
"""

from typing import Protocol

from torch import Tensor


class Kernels(Protocol):
    """Four kernels over contiguous tensors. The caller allocates every result."""

    def map(
        self,
        formula: str,
        a: float,
        b: float,
        x: Tensor,
        other: Tensor | None,
        repeat: int,
        out: Tensor,
        mask: Tensor | None,
    ) -> None:
        """Apply a formula to flat x. It may read its bits from mask, and write them."""

    def pack(self, flags: Tensor, invert: bool, mask: Tensor) -> None:
        """Pack flat flags, least significant bit first, with zeros for padding."""

    def argmax(self, x: Tensor, index: Tensor) -> None:
        """Reduce [outer, size, inner] to [outer, k, inner]: the k largest, in any order."""

    def put(self, out: Tensor, index: Tensor, value: float) -> None:
        """Write value at each line's k indices, passing over one that is out of range."""
