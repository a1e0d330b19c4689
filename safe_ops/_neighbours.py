"""The names that stored pickles look up here."""

from ._memory.layers import (  # noqa: F401
    SafeAdaptiveAvgPool1d,
    SafeAdaptiveAvgPool2d,
    SafeAdaptiveAvgPool3d,
    SafeAvgPool1d,
    SafeAvgPool2d,
    SafeAvgPool3d,
    SafeBatchNorm1d,
    SafeBatchNorm2d,
    SafeBatchNorm3d,
    SafeConv1d,
    SafeConv2d,
    SafeConv3d,
    SafeConvTranspose1d,
    SafeConvTranspose2d,
    SafeConvTranspose3d,
    SafeMaxPool1d,
    SafeMaxPool2d,
    SafeReflectionPad1d,
    SafeReflectionPad2d,
    SafeReflectionPad3d,
)
