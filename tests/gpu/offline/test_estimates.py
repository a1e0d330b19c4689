"""Estimates what the CUDA kernels cost on an H100, and writes build/cuda-estimates.md.

Instructions are counted in NVRTC's machine code for sm_90. Launches are counted, and their shapes
read, in the stand-in for the driver. Nothing here is a measurement.
"""

import ctypes
import functools
import re

import torch

import safe_ops
from safe_ops._bench.cases import CASES
from safe_ops._kernels import native

from ...harness import ROOT
from .disassembly import functions, phases, registers
from .test_launch import _two_architectures, driver, state  # noqa: F401

INSTRUCTIONS_PER_SECOND = 132 * 128 * 1.755e9
BYTES_PER_SECOND = 3.35e12
# The channels and the width of each input of a norm in ResNet-50.
RESNET = [(64, 112), (64, 56), (128, 56), (256, 56), (128, 28), (256, 28), (512, 28)]
RESNET += [(256, 14), (512, 14), (1024, 14), (512, 7), (2048, 7)]
LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
# The fewest that stock has: a norm and an activation each way, and for a group norm a launch for
# its sums each way, one for its backward's factors and one for its parameters.
STOCK_LAUNCHES = {"batch_norm_act": 4, "group_norm_act": 8, "masked_fill, broadcast": 4}
BLOCK, WARP = 256, 32


def instructions(kernel, blocks, sums, applies, windows, gathers, width, span):
    """Of one launch. Note [A norm's blocks] in norm_threads.h describes the eight phases."""
    prepare, first, fold, leave, gather, refold, settle, second = kernel
    every, few, loops = 100, prepare.once, 0  # 100 is for finding the block, and for the barriers.
    if sums:
        every += first.once + fold.once + 2 * fold.loop
        few, loops = few + leave.once + 64 // width * leave.loop, first.loop
    if applies:
        every += gather.once + (gathers + 1) // 2 * gather.loop + refold.once + refold.loop
        every += second.once
        few, loops = few + settle.once + 64 // span * settle.loop, loops + second.loop
    return blocks * (BLOCK * every + WARP * few) + windows * loops


def launched(library, path, work):
    """The plan of each norm kernel that the work launches. None of them runs."""
    ctypes.CDLL(library).describe_launches(bytes(path))
    try:
        result = work()
    finally:
        ctypes.CDLL(library).describe_launches(None)
    return result, [[*map(int, line.split())] for line in path.read_text().splitlines()]


def table(*rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def kernel_rows(code, used):
    for name in sorted(code):
        label = re.sub("_+", " ", re.sub("safe_ops__(cuda__)?", "", name)).strip()
        each = ""
        if "NormThread" in name and "double" not in name:
            parts = phases(code[name])
            each = f"{parts[1].loop / 8:.0f} + {parts[7].loop / 8:.0f}"
        elif "MapThread" in name:
            each = f"at most {code[name].count(';') / 8:.0f}"
        yield label, used[name], each


def launch_rows(counter):
    """Stock's ops that run beside our kernels are listed, since they launch too."""
    mask = torch.ones(8, 1, 1, 32, dtype=torch.bool)
    broadcast = CASES["masked_fill"]._replace(operands=lambda _: [mask])
    for name, case in {**CASES, "masked_fill, broadcast": broadcast}.items():
        x = torch.randn(8, 64, 32, 32, requires_grad=True).contiguous(memory_format=LAYOUTS["last"])
        x = x if "norm" in name else x.contiguous()
        operands = case.operands(x)
        grad = case.ours(x, *operands).detach()
        counter.launches = 0
        with torch.profiler.profile() as profiler:
            leaves = [t for t in (x, *operands) if t.requires_grad]
            torch.autograd.grad(case.ours(x, *operands), leaves, grad)
        outermost = [
            e.name
            for e in profiler.events()
            if not getattr(e.cpu_parent, "name", "").startswith("aten::")
        ]
        names = [name.removeprefix("aten::") for name in outermost if name.startswith("aten::")]
        others = [n for n in names if not re.match("empty|view|as_strided|narrow|expand|detach", n)]
        yield name, counter.launches, ", ".join(others), STOCK_LAUNCHES.get(name, "")


def shape_rows(code, plans_of):
    for dtype, type_name in ((torch.bfloat16, "BFloat16"), (torch.float32, "float")):
        forward, backward = (
            phases(
                next(
                    c
                    for n, c in code.items()
                    if re.search(f"NormThread.*{type_name}_+{way}.*Curves_0", n)
                )
            )
            for way in ("false", "true")
        )
        for channels, size in RESNET:
            for name, layout in LAYOUTS.items():
                x = torch.empty(64, channels, size, size, dtype=dtype, memory_format=layout)
                weight = torch.ones(channels, requires_grad=True)
                leaves = x.requires_grad_(), weight
                op = functools.partial(
                    safe_ops.batch_norm_act, x, None, None, weight, training=True
                )
                out, there = plans_of(op)
                _, back = plans_of(functools.partial(torch.autograd.grad, out, leaves, x.detach()))
                count = sum(instructions(forward, *plan) for plan in there)
                count += sum(instructions(backward, *plan) for plan in back)
                times = count / INSTRUCTIONS_PER_SECOND, 8 * x.nbytes / BYTES_PER_SECOND
                yield (
                    list(x.shape),
                    type_name,
                    name,
                    len(there + back),
                    *(round(t * 1e6, 1) for t in times),
                )


def test_norms_keep_to_their_registers_launches_and_instructions(state, driver, tmp_path):  # noqa: F811
    (cubin := tmp_path / "kernels.cubin").write_bytes(native.cubin_for(90))
    code, used = functions(cubin), registers(cubin)
    launches = list(launch_rows(state))
    shapes = list(shape_rows(code, functools.partial(launched, driver, tmp_path / "plans")))
    report = [
        "# Estimates for the CUDA kernels on an H100",
        "They come from the machine code, and not from a GPU.",
        table(
            ("kernel", "registers", "instructions for each element, by pass"),
            *kernel_rows(code, used),
        ),
        table(
            (
                "op, forward and backward",
                "our launches",
                "stock's ops beside them",
                "stock's launches",
            ),
            *launches,
        ),
        table(
            (
                "batch norm and ReLU",
                "type",
                "channels",
                "launches",
                "instructions, µs",
                "memory, µs",
            ),
            *shapes,
        ),
    ]
    (ROOT / "build").mkdir(exist_ok=True)
    (ROOT / "build" / "cuda-estimates.md").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    assert max(count for name, count in used.items() if re.search("Norm|Parameter", name)) <= 64
    assert [row for row in launches if row[3] and (row[2] or not 0 < row[1] <= row[3])] == []
    assert [row for row in shapes if not (2 <= row[3] <= 4 and row[4] < row[5])] == []
