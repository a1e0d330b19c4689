"""What the guards tell the user."""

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
