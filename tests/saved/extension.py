"""A write from C++ that runs no op, as the kernel of somebody's extension makes."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from safe_ops._build.targets import TORCH, include_folders

_SOURCE = """
#include <c10/core/TensorImpl.h>
extern "C" void scale(c10::TensorImpl* tensor, float factor) {
  float* values = static_cast<float*>(tensor->mutable_data());
  for (int64_t i = 0; i < tensor->numel(); ++i) values[i] *= factor;
}
"""


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "scale.cpp")).write_text(_SOURCE)
        flags = [
            "-std=c++20",
            "-DNDEBUG",
            "-shared",
            "-fPIC",
            *(f"-I{f}" for f in include_folders()),
        ]
        built = source.with_suffix(".so")
        subprocess.run(["c++", *flags, source, f"-L{TORCH}/lib", "-lc10", "-o", built], check=True)
        return ctypes.PyDLL(str(built))


def triple_(tensor):
    """For a dense float32 tensor on the CPU. It moves no version."""
    _library().scale(ctypes.c_void_p(tensor._cdata), ctypes.c_float(3))
    return tensor


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return triple_(x)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad
