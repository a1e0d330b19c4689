"""The fused batch norm, as modules. Pickles name these classes, here and in modules.py."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._fusion.calls import activation_in
from ._fusion.kinds import KINDS
from ._kernels.activations import ACTIVATIONS, NO_ACTIVATION, named
from ._ops.forwards import runs_stocks_forward
from ._ops.marks import SAFE, mark
from ._ops.norm import advance, batch_norm, check_activation, check_residual
from ._ops.routing import is_capturing_graph

_TENSORS = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
_SETTINGS = "num_features", "eps", "momentum", "affine", "track_running_stats"


def _activation_layer(name: str | None, negative_slope: float) -> nn.Module:
    if name is None:
        return nn.Identity()
    activation = named(name, float(negative_slope))
    cls = ACTIVATIONS[activation.formula].layers[0]
    layer = cls() if name == "relu6" else cls(**activation.arguments())
    return mark(layer) if cls in SAFE else layer


class BatchNormAct(nn.Module):
    """Holds a stock norm as ``norm``, and a stock activation as ``act``.

    It is no subclass of the norm. Tools that replace each ``nn.BatchNorm2d`` would drop the
    activation of one that was, and here they replace ``norm`` alone.
    """

    _stock: ClassVar[type[nn.Module]]
    _has_had_residual = _is_reverted = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = "relu",
        negative_slope: float = 0.01,
    ) -> None:
        check_activation(type(self).__name__, activation, negative_slope)
        super().__init__()
        options = {} if bias else {"bias": False}  # Not every torch has this argument.
        self.norm = self._stock(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.act = _activation_layer(activation, negative_slope)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips only this form.
            out = self._fused(x, residual)
            if out is not None:
                return out
        out = self.norm(x)
        return self.act(out if residual is None else out + residual)

    @torch.jit.unused
    def _fused(self, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """None unless the two layers are still stock's, and nothing would miss their calls."""
        if is_capturing_graph(x) or torch.compiler.is_dynamo_compiling():
            return None
        vars(self)["_has_had_residual"] = self._has_had_residual or residual is not None
        norm: Any = self.norm
        act = self.act
        if self._is_reverted or type(norm) is not self._stock or not runs_stocks_forward(norm):
            return None
        activation, _ = activation_in((act,))
        if not (
            activation is not NO_ACTIVATION
            or (type(act) is nn.Identity and runs_stocks_forward(act))
        ):
            return None
        if x.dim() not in KINDS[self._stock.__name__].dims:
            return None  # Stock words the error.
        if residual is not None:
            check_residual(type(self).__name__, x, residual)
        bn: Any = norm
        return batch_norm(x, advance(bn), bn.weight, bn.bias, bn.eps, activation, residual)

    def become_stock(self) -> None:
        """Become an ``nn.Sequential``, unless a caller needs the residual, which that lacks."""
        is_plain = type(self).__module__ == __name__ and not self._has_had_residual
        if is_plain:
            vars(self).pop("_has_had_residual", None)
            self.__class__ = nn.Sequential  # type: ignore[assignment]
        else:
            self._is_reverted = True

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name in (*_TENSORS, *_SETTINGS, "activation", "negative_slope")
            and type(self).__module__ == __name__
        ):
            child = "norm" if name in (*_TENSORS, *_SETTINGS) else "act"
            raise AttributeError(
                f"{type(self).__name__} has no {name} of its own, so setting it would do nothing. "
                f"Change the layer's .{child} instead."
            )
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A stock norm's keys lack the name of our child, and so do those of format 4."""
        for name in _TENSORS:
            if prefix + name in state and f"{prefix}norm.{name}" not in state:
                state[f"{prefix}norm.{name}"] = state.pop(prefix + name)
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "activation" not in state or "norm" in self._modules:
            return
        # In format 4 this layer was the norm itself. Its pre-hooks may rebuild the weight.
        own, norm = vars(self), self._stock(1).train(self.training)
        vars(norm).update({name: own.pop(name) for name in _SETTINGS})
        for table in ("_parameters", "_buffers"):
            names = [name for name in own[table] if name.startswith(_TENSORS)]
            vars(norm)[table] = {name: own[table].pop(name) for name in names}
        if pruned := [name for name in _TENSORS if name in own]:
            vars(norm).update({name: own.pop(name) for name in pruned})
            table = "_forward_pre_hooks"
            vars(norm)[table], own[table] = own[table], vars(norm)[table]
        self.norm = norm
        self.act = _activation_layer(own.pop("activation"), own.pop("negative_slope")).train(
            self.training
        )


class SafeBatchNormAct1d(BatchNormAct):
    """An :class:`torch.nn.BatchNorm1d` fused with an activation. See :func:`batch_norm_act`."""

    _stock = nn.BatchNorm1d


class SafeBatchNormAct2d(BatchNormAct):
    """An :class:`torch.nn.BatchNorm2d` fused with an activation. See :func:`batch_norm_act`.

    It is called with ``(x, residual=None)``, and loads a stock batch norm's ``state_dict``. Its
    children ``norm`` and ``act`` are stock layers, which run as one op unless they are replaced.

    >>> layer = SafeBatchNormAct2d(3, activation="silu")
    >>> layer.load_state_dict(nn.BatchNorm2d(3).state_dict())
    <All keys matched successfully>
    >>> layer(torch.randn(2, 3, 4, 4)).mul_(2).sum().backward()
    """

    _stock = nn.BatchNorm2d


class SafeBatchNormAct3d(BatchNormAct):
    """An :class:`torch.nn.BatchNorm3d` fused with an activation. See :func:`batch_norm_act`."""

    _stock = nn.BatchNorm3d
