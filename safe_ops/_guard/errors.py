"""What the guards tell the user."""

from collections.abc import Sequence
from traceback import FrameSummary

# Never advise moving the step after both backward calls: each loss then leaks into the
# other's gradients, and a GAN mistrains with no error.
PARAMETER_CURE = (
    "Give each loss its own parameters with loss.backward(inputs=...), before any step. "
    "Or detach() what the first loss shares with the second, and run a second forward "
    "after the step."
)
CURES = {
    "activation_output": (
        "Only the activation needs it. Use its Safe module, such as safe_ops.SafeReLU, or "
        'call safe_ops.patch() (with ops="all" for other than ReLU and LeakyReLU).'
    ),
    "producer_output": (
        "The op that made it needs it back. Write out of place (y = y + ...), write with "
        "an in-place op of safe_ops such as scatter_onehot or masked_zero, or run under "
        "safe_ops.protect()."
    ),
    "shared_input": (
        "A layer that read it needs it back. Write out of place (x = x + ..., "
        "inplace=False), write to a clone(), or run under safe_ops.protect()."
    ),
    "parameter": PARAMETER_CURE,
    "buffer": (
        "Use a clone() of it in the forward, update it after backward, or run under "
        "safe_ops.protect()."
    ),
}


class InplaceError(RuntimeError):
    """A tensor that backward needs has been overwritten.

    Attributes:
        written_at: the line that wrote, or None if the write bypassed PyTorch.
        saved_at: the line that saved the tensor, or None if that is not known.
        kind: ``"activation_output"``, ``"producer_output"``, ``"shared_input"``,
            ``"parameter"`` or ``"buffer"``.
    """

    __module__ = "safe_ops"

    def __init__(
        self,
        message: str,
        written_at: FrameSummary | None = None,
        saved_at: FrameSummary | None = None,
        kind: str = "shared_input",
    ) -> None:
        super().__init__(message)
        self.written_at, self.saved_at, self.kind = written_at, saved_at, kind


class StaleParameterWarning(UserWarning):
    """Backward used a parameter's old value, because it changed after the forward."""

    __module__ = "safe_ops"


def place(frame: FrameSummary | None) -> str:
    return f"{frame.filename}:{frame.lineno}" if frame else "an unknown line"


def refusal(
    frame: FrameSummary | None, shape: Sequence[int], kind: str, problem: str
) -> InplaceError:
    return InplaceError(
        f"safe_ops: a {'parameter' if kind == 'parameter' else 'tensor'} of shape {list(shape)} "
        "that backward needs has been modified by an inplace operation "
        + (f"at {place(frame)}. " if frame else "(diagnose() finds the line). ")
        + problem,
        frame,
        kind=kind,
    )


def recomputation_problem(is_parameter: bool, is_certain: bool) -> str:
    return (
        "This backward recomputes a checkpoint, or runs a Function, whose forward came before "
        f"that write, and {'it has read' if is_certain else 'it could read'} the new values. "
        + (PARAMETER_CURE if is_parameter else "Write out of place, or to a clone().")
    )


def stale_read(
    frame: FrameSummary | None, shape: Sequence[int], is_parameter: bool
) -> InplaceError:
    kind = "parameter" if is_parameter else "shared_input"
    return refusal(frame, shape, kind, recomputation_problem(is_parameter, is_certain=True))


# Why a record has no values to give, by the watcher's word for it.
LOSSES = {
    "unexplained": "the write used a pointer taken before the tensor was saved",
    "captured": "the write was captured into a CUDA graph",
    "no_copy": "memory ran out, a backward wrote after its last use, or an out= was resized",
    "hidden": "it may be the noise of an in-place RReLU, which this torch does not show",
}
