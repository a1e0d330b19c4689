"""What every backend provides. csrc/kernels/kernels.h gives the same contract in full.

The fused batch norm is a family of its own, which a backend may lack. norms.py has it.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

# Kernel, stride, padding and dilation, each as (height, width).
Window = Sequence[list[int] | tuple[int, int]]


class Kernels(Protocol):
    """Seven kernels over contiguous tensors. The caller allocates every result."""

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

    def pool(self, x: Tensor, window: Window, relu: bool, out: Tensor, places: Tensor) -> None:
        """Max-pool [planes, height, width, channels], noting each winner's place."""

    def unpool(self, grad: Tensor, places: Tensor, window: Window, out: Tensor) -> None:
        """Sum each gradient into its winner, and zero the rest of out."""

    def fold(self, places: Tensor, bits: int, packed: Tensor, unfolds: bool) -> None:
        """Pack flat places, or unpack them. Byte i holds places i, i + len(packed), ..."""
