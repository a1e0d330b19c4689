"""What a rewritten graph calls. Each call runs stock's ops where ours decline."""

import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernels import backends
from .._kernels.activations import ACTIVATIONS, NO_ACTIVATION, Activation
from .._ops.attempts import try_activation
from .._ops.norm import Kind, Statistics, fused_norm
from .._ops.pooling import try_max_pool2d
from .._torch import stock


def activate(input: Tensor, *fields: Any) -> Tensor:
    """Given the fields of an ``Activation``."""
    call = Activation(*fields)
    if call.formula == "copy":
        return input
    out, arguments = None, call.arguments()
    if not call.is_smooth():
        out = try_activation(call.formula, input, call.inplace, *arguments.values())
    arguments |= {"inplace": True} if call.inplace else {}
    return getattr(stock, ACTIVATIONS[call.formula].op)(input, **arguments) if out is None else out


def max_pool2d(input: Tensor, *window: Any) -> Tensor:
    out = try_max_pool2d(input, *window)
    return stock.max_pool2d(input, *window) if out is None else out


@dataclass(eq=False)
class Plan:
    """One fused norm. Its ``run`` is the node's target, and the rewrites set its fields."""

    name: str
    kind: Kind
    dtype: torch.dtype  # Of the result. The input is cast to it.
    activation: Activation = NO_ACTIVATION
    add: Callable[[Tensor, Tensor], Tensor] = operator.add
    residual_leads: bool = False  # It is the sum's first operand, and so decides the strides.
    keeps_layout: bool = False
    has_declined: bool = False

    def run(
        self,
        input: Tensor,
        weight: Any = None,
        bias: Any = None,
        eps: float = 0.0,
        num_groups: int = 0,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.0,
        residual: Tensor | None = None,
        addends: tuple[Tensor, ...] = (),
    ) -> Tensor:
        kind, statistics = self.kind, Statistics(running_mean, running_var, training, momentum)
        x, parameters, addend = input, (weight, bias), None
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        if kind is Kind.FROZEN:
            parameters = weight.view(-1), bias.view(-1)
        elif kind is Kind.INSTANCE:
            num_groups = x.size(1)
        elif num_groups and x.is_cuda and not self.keeps_layout and type(x) is Tensor:
            x = x if backends.groups_keep_layout(x.device) else x.contiguous()
        for term in addends:
            term = term if term.dim() == 1 else term.reshape(-1, x.size(1))
            addend = term if addend is None else addend + term
        if not (self.residual_leads or kind is Kind.FROZEN) or self._is_in_order(x, residual):
            out = fused_norm(
                x,
                kind,
                *parameters,
                eps,
                groups=num_groups,
                statistics=statistics,
                residual=residual,
                addend=addend,
                activation=self.activation,
                keeps_layout=self.keeps_layout,
            )
            if out is not None:
                return out
        if addend is not None:
            input = input + addend.to(input.dtype)[(..., *[None] * (input.dim() - 2))]
        out = self._stocks_norm(input, weight, bias, eps, num_groups, statistics)
        if residual is not None:
            out = self.add(residual, out) if self.residual_leads else self.add(out, residual)
        return activate(out, *self.activation)

    def _is_in_order(self, x: Tensor, residual: Any) -> bool:
        """Whether a pointwise op of its first operand has the strides that our result would."""
        may_be_last = self.kind is not Kind.INSTANCE and x.dim() in (4, 5)
        is_dense = x.is_contiguous() or (may_be_last and x.movedim(1, -1).is_contiguous())
        return is_dense and (not self.residual_leads or residual.stride() == x.stride())

    def _stocks_norm(
        self, x: Tensor, weight: Any, bias: Any, eps: float, groups: int, statistics: Statistics
    ) -> Tensor:
        if not self.has_declined and type(x) is Tensor:
            self.has_declined = True
            words = "%s runs stock's ops for an input of shape %s, strides %s and type %s."
            logging.getLogger("safe_ops").info(words, self.name, [*x.shape], x.stride(), x.dtype)
        if self.kind is Kind.FROZEN:
            return x * weight + bias
        if self.kind is Kind.GROUP:
            return stock.group_norm(x, groups, weight, bias, eps)
        if self.kind is Kind.INSTANCE:
            return torch.nn.functional.instance_norm(x, weight=weight, bias=bias, eps=eps)
        return stock.batch_norm(x, *statistics[:2], weight, bias, *statistics[2:], eps)
