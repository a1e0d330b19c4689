"""What the guards tell the user."""

import functools
import re
import textwrap
from collections.abc import Sequence
from traceback import FrameSummary
from typing import Any

from .._saved import sites
from .._saved.sites import Site
from . import advice

STOCKS_WORDS = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)

OTHER_NOISE = "backward recomputes a checkpoint, and gets other noise than the forward had."
MISSED = "  Stock PyTorch misses this. If backward reads these values, the gradient is wrong."


class InplaceError(RuntimeError):
    """A tensor that backward needs has been overwritten, or one of that fault's siblings.

    Attributes:
        written_at: the line that wrote, or None if the write bypassed PyTorch.
        saved_at: the line that saved the tensor, or None if that is not known.
        kind: one of those in docs/errors.md, such as ``"parameter"`` or ``"hooked_output"``.
        name: the qualified name of the parameter or buffer, or None.
        module: the qualified name of the module that saved the tensor, or None.
    """

    __module__ = "safe_ops"

    def __init__(
        self,
        message: str,
        written_at: FrameSummary | None = None,
        saved_at: FrameSummary | None = None,
        kind: str = "shared_input",
        *,
        name: str | None = None,
        module: str | None = None,
        fault_line: str = "",
    ) -> None:
        super().__init__(message)
        self.written_at, self.saved_at, self.kind = written_at, saved_at, kind
        self.name, self.module = name, module
        self.fault_line = fault_line  # This tells one fault from another.


@functools.cache
def error_class(stock: Any) -> type[InplaceError]:
    """An InplaceError that is caught wherever stock's class is."""
    if issubclass(InplaceError, stock):
        return InplaceError

    def reduce(error: InplaceError) -> tuple[Any, ...]:
        return _unpickle, (stock, *error.args), vars(error)

    return type(
        "InplaceError", (InplaceError, stock), {"__module__": "safe_ops", "__reduce__": reduce}
    )


def _unpickle(stock: Any, message: str) -> InplaceError:
    return error_class(stock)(message)


class StaleParameterWarning(UserWarning):
    """Backward used a parameter's old value, because it changed after the forward."""

    __module__ = "safe_ops"


def _line(frame: FrameSummary) -> str:
    return f"{frame.filename}:{frame.lineno}"


def place(site: Site) -> str:
    """The user's line, with that of the library which it called beside it."""
    if site.frame is None:
        return "an unknown line"
    if site.library is None:
        return _line(site.frame)
    inside = re.sub(r".*-packages.", "", _line(site.library))
    return f"{_line(site.frame)} (in {inside})"


def first_known(*numbers: int) -> str:
    """The place of the first of these sites that has a line."""
    return next((place(site) for site in map(sites.site, numbers) if site.frame), "")


def quote(label: str, number: int) -> list[str]:
    site = sites.site(number)
    source = site.frame.line if site.frame else None
    return [f"  {label} {place(site)}", *([f"    {source}"] if source else [])]


def describe(name: str | None, shape: Sequence[int]) -> str:
    return f"  Tensor: {name}, of shape {list(shape)}" if name else f"  Shape: {list(shape)}"


def _paragraph(text: str) -> str:
    return textwrap.fill(
        text,
        96,
        initial_indent="  ",
        subsequent_indent="  ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def compose(headline: str, facts: Sequence[str], kind: str, cure: str) -> str:
    """A diagnosis. Its headline keeps stock's words on one line, so that a search finds them."""
    return "\n".join([headline, "", *facts, f"  Kind: {kind}", "", _paragraph(f"Cure: {cure}")])


def add_hint(error: BaseException | None, feature: str) -> None:
    """Inside a guard, stock's own check runs only on what was saved outside it."""
    text = str(error) if type(error) is RuntimeError else ""
    if error and STOCKS_WORDS in text and "expected version" in text and "safe_ops" not in text:
        error.args = (
            f"{text}\n\nsafe_ops.{feature}() covers only what is saved while it is active, and "
            "this tensor was saved outside it. Put the forward inside the block too.",
        )


def refusal(site: Site, shape: Sequence[int] | None, kind: str, problem: str) -> InplaceError:
    size = "" if shape is None else f" of shape {list(shape)}"
    return InplaceError(
        f"safe_ops: a {'parameter' if kind == 'parameter' else 'tensor'}{size} "
        "that backward needs has been modified by an inplace operation "
        + (f"at {place(site)}. " if site.frame else "(diagnose() finds the line). ")
        + problem,
        site.frame,
        kind=kind,
        fault_line=place(site),
    )


def recomputation_problem(is_parameter: bool, is_certain: bool) -> str:
    return (
        "This backward recomputes a checkpoint, or runs a Function, whose forward came before "
        f"that write, and {'it has read' if is_certain else 'it could read'} the new values. "
        + (advice.PARAMETER if is_parameter else "Give the forward a clone() of the tensor.")
    )


def stale_read(site: Site, shape: Sequence[int], is_parameter: bool) -> InplaceError:
    kind = "parameter" if is_parameter else "recomputation"
    return refusal(site, shape, kind, recomputation_problem(is_parameter, is_certain=True))


def redrawn(site: Site) -> InplaceError:
    facts = [f"  Drawn again at {place(site)}"] if site.frame else []
    message = compose(f"safe_ops: {OTHER_NOISE}", [*facts, MISSED], "recomputation", advice.NOISE)
    return InplaceError(message, site.frame, kind="recomputation", fault_line=place(site))


# Why a record has no values to give, by the engine's word for it.
LOSSES = {
    "unexplained": "the write used a pointer taken before the tensor was saved",
    "captured": "the write was captured into a CUDA graph",
    "no_copy": (
        "memory ran out or was freed, a backward wrote after its last use, "
        "or an out= argument was resized"
    ),
    "hidden": "it may be the noise of an in-place RReLU, which this torch does not show",
}
