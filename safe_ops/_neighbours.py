"""The lean layers that ``convert()`` swaps in. Pickles name them, so they must stay here.

Each is its stock class with another ``forward``, and has no state of its own.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._linear import is_frozen, without_input
from ._pooling import try_max_pool1d, try_max_pool2d

LEAN: dict[type[nn.Module], type[nn.Module]] = {}


class _Lean:
    """Makes TorchScript compile the stock layer instead."""

    def __prepare_scriptable__(self) -> nn.Module:
        stock = object.__new__(type(self).__mro__[2])
        stock.__dict__ = self.__dict__
        return stock


def _define(stock: type[nn.Module], forward: Callable[..., Any]) -> None:
    name = f"Safe{stock.__name__}"
    globals()[name] = LEAN[stock] = type(name, (_Lean, stock), {"forward": forward, "__module__": __name__})
