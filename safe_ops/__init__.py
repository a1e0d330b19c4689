"""Cure or locate PyTorch's in-place autograd errors. Only the names here are public."""

from . import _neighbours, functional, modules  # noqa: F401  Pickles look for the first here.
from ._guard import InplaceError, StaleParameterWarning, diagnose, protect
from ._kernels.backends import active_backend
from ._memory.convert import convert, fuse, revert
from ._memory.recompute import recompute
from ._memory.report import memory_report
from ._patch.patching import is_patched, patch, unpatch
from ._reset import reset
from .functional import *  # noqa: F403
from .modules import *  # noqa: F403

__version__ = "0.4.0"
__all__ = [
    "InplaceError",
    "StaleParameterWarning",
    "active_backend",
    "convert",
    "diagnose",
    "fuse",
    "is_patched",
    "memory_report",
    "patch",
    "protect",
    "recompute",
    "reset",
    "revert",
    "unpatch",
]
__all__ += functional.__all__
__all__ += modules.__all__
