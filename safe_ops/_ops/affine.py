"""Lets a linear op keep its input's shape instead of its input.

Average pooling, reflection padding, a convolution with a frozen weight and a frozen
batch norm in eval mode are affine in everything that needs a gradient. Their backward
takes the saved input and reads only its shape. So the stock op runs, with its own
autograd node, under hooks that swap that input for unwritten memory.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .. import _torch as internals
from .._autograd import stand_ins
from .._torch import hooks
from .routing import Route, is_recording, route


def is_frozen(*tensors: Tensor | None) -> bool:
    return not any(tensor is not None and tensor.requires_grad for tensor in tensors)


def without_input(op: Callable[[], Tensor], input: Any, *constants: Tensor | None) -> Tensor:
    """Run an op that is affine in input and in any of the constants that need a gradient."""
    present = [tensor for tensor in constants if tensor is not None]
    is_eager = route(input, *present) is Route.EAGER and is_recording(input, *present)
    if not (is_eager and internals.hooks_are_allowed()):
        return op()
    return stand_ins.run_without(op, input)


def is_affine_convolution(input: Any, weight: Any, *_: Any, **__: Any) -> bool:
    return is_frozen(weight)


def is_affine_batch_norm(
    input: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *_: Any
) -> bool:
    return not training and is_frozen(weight, mean, var)


def _is_affine_functional_batch_norm(
    input: Any,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    *_: Any,
    **__: Any,
) -> bool:
    return is_affine_batch_norm(input, weight, bias, mean, var, training)


_CONVOLUTIONS = (getattr(F, f"conv{kind}{dims}d") for kind in ("", "_transpose") for dims in "123")
_POOLS = (getattr(F, f"{kind}avg_pool{dims}d") for kind in ("", "adaptive_") for dims in "123")
_IS_AFFINE: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys(_CONVOLUTIONS, is_affine_convolution),
    F.batch_norm: _is_affine_functional_batch_norm,
    **dict.fromkeys((F.pad, *_POOLS), lambda *_, **__: True),
}


class AffineOps(TorchFunctionMode):
    """Lets each op of a layer drop its input if the tensors that it is really given allow.

    The layer's own attributes cannot tell: an adapter may add a trained delta to its weight.
    So may another function mode, and this one therefore goes under all others.
    """

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        internals.require("convert")  # A pickle brings converted layers with no convert().
        try:
            hooks.FUNCTION_MODE.install(self)
            return forward()
        finally:
            try:
                internals.remove_function_mode(self)
            except BaseException:  # Ctrl-C must not leave the mode behind.
                internals.remove_function_mode(self)
                raise

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, is_affine = kwargs or {}, _IS_AFFINE.get(func)
        if is_affine is None or not args or not is_affine(*args, **kwargs):
            return func(*args, **kwargs)
        tensors = [value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor)]
        return without_input(lambda: func(*args, **kwargs), args[0], *tensors)
