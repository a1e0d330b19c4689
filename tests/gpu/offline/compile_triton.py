"""Compiles what the Triton backend would launch, for a GPU that need not be there.

It runs as a program, since the tests' own process has Triton in interpreter mode. Each
launch goes through Triton's own specialisation, so it also counts recompilations.
"""

import json
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from safe_ops._kernels import triton_launch as backend
from safe_ops._kernels.formulas import FORMULAS

from ...harness import DTYPES
from .disassembly import functions, has_wide, spills

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
compiled = {}


def compile_instead(kernel, grid, arguments):
    compiler = make_backend(TARGET)
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound, specialization, options = bind(*arguments, **backend.OPTIONS)
    key = f"{kernel.__name__} {specialization}"
    if key in compiled:
        return
    options, *source = kernel._pack_args(compiler, backend.OPTIONS, bound, specialization, options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(triton.compile(ASTSource(kernel, *source), TARGET, vars(options)).asm["cubin"])
        cubin.flush()
        (code,) = functions(cubin.name).values()
    compiled[key] = {
        "wide": has_wide("LDG", code) and has_wide("STG", code),
        "spills": spills(code),
    }


def launch_everything(size, slope):
    mask = torch.empty(size, dtype=torch.uint8)
    backend.pack(mask.bool(), slope > 0, mask)
    for dtype in DTYPES:
        x = torch.empty(2 * size, dtype=dtype)
        for formula, row in FORMULAS.items():
            backend.map(formula, slope, 0.0, x, x if row.binary else None, 1, x, mask)
        backend.map("add_relu", 0.0, 0.0, x, x[:2], size, x, mask)


backend.start = compile_instead
launch_everything(64, 0.1)
first = dict(compiled)
launch_everything(1001, 0.0)
print(json.dumps({"kernels": first, "recompiled": len(compiled) - len(first)}))
