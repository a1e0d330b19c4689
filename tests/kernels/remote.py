"""Builds driver.cpp for a target, and presents it as a backend's kernels."""

import hashlib
import platform
import struct
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from safe_ops._build.targets import ISA_FLAGS, SOURCES, loop_flags

from ..harness import ROOT, require

HERE = Path(__file__).parent
# Optimising the instrumented loops takes far longer than running them.
SANITIZE = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
_FAMILY = {"avx2": "x86_64", "avx512": "x86_64", "neon": "aarch64"}


def _runs_natively(isa):
    if isa == "plain" or (isa == "neon" and platform.machine() == "aarch64"):
        return True
    features = Path("/proc/cpuinfo").read_text().split()
    return isa != "neon" and all(flag[2:] in features for flag in ISA_FLAGS[isa])


def _plan(target):
    """The compiler's command line, and the emulator's."""
    if target == "cuda":
        return ["g++", "-std=c++17", *SANITIZE], []
    flags = loop_flags(target)
    if _runs_natively(target):
        return ["g++", *flags, *SANITIZE], []
    if target == "avx512":
        portable = [flag for flag in flags if flag not in ISA_FLAGS[target]]
        return ["g++", *portable, "-O0", "-fsanitize=address", f"-I{HERE / 'emulated'}"], []
    family = _FAMILY[target]
    return [f"{family}-linux-gnu-g++", *flags, "-static"], [f"qemu-{family}", "-cpu", "max"]


def _build(command):
    files = [
        p
        for p in [*(SOURCES / "kernels").rglob("*"), *HERE.rglob("*")]
        if p.suffix in (".h", ".cpp")
    ]
    contents = b"".join(path.read_bytes() for path in sorted(files))
    digest = hashlib.sha256(contents + repr(command).encode()).hexdigest()[:16]
    driver = ROOT / "build" / "drivers" / digest
    driver.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(driver.with_suffix(".lock")):
        if not driver.exists():
            partial = driver.with_suffix(".partial")
            sources = ["-Wno-psabi", f"-I{SOURCES}", HERE / "driver.cpp"]
            subprocess.run([*command, *sources, "-o", partial], check=True)
            partial.rename(driver)
    return driver


class Remote:
    def __init__(self, target):
        command, emulator = _plan(target)
        require(command[0], *emulator[:1])
        self.target = target
        self.process = subprocess.Popen(
            [*emulator, _build(command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.formulas = self.process.stdout.readline().decode().split()

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def _call(self, kernel, layout, fields, tensors):
        """Send a struct of csrc/kernels/kernels.h, whose pointers follow its other fields."""
        head = struct.pack(layout, *fields)
        buffers = {}
        for place, tensor in enumerate(tensors):
            if tensor is not None:
                buffers.setdefault(id(tensor), (tensor, []))[1].append(len(head) + 8 * place)
        head += bytes(8 * len(tensors))
        message = [struct.pack("2q", kernel, len(head)), head, struct.pack("q", len(buffers))]
        for tensor, offsets in buffers.values():
            message += [
                struct.pack("2q", tensor.data_ptr() % 64, tensor.nbytes),
                tensor.view(-1).view(torch.uint8).numpy().tobytes(),
                struct.pack(f"{len(offsets) + 1}q", len(offsets), *offsets),
            ]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        for tensor, _ in buffers.values():
            received = self.process.stdout.readinto(tensor.view(-1).view(torch.uint8).numpy())
            assert received == tensor.nbytes, f"the {self.target} driver died"

    def map(self, formula, a, b, x, other, repeat, out, mask):
        period = 1 if other is None else other.numel()
        fields = self.formulas.index(formula), _TYPES[x.dtype], x.numel(), repeat, period, a, b
        self._call(0, "2i3q2d", fields, [x, other, out, mask])

    def pack(self, flags, invert, mask):
        self._call(1, "2q", (flags.numel(), invert), [flags, mask])

    def argmax(self, x, index):
        parts = max(1, x.size(1) // 8)
        scratch = index.new_zeros(index.numel() * parts)
        self._call(
            2,
            "i5qd",
            (_TYPES[x.dtype], *x.shape, index.size(1), parts, 0),
            [x, None, index, scratch],
        )

    def put(self, out, index, value):
        self._call(
            3,
            "i5qd",
            (_TYPES[out.dtype], *out.shape, index.size(1), 1, value),
            [None, out, index, None],
        )

    def _pool(self, kernel, large, small, window, relu, tensors):
        axes = [
            number
            for d in (0, 1)
            for number in (large.size(d + 1), small.size(d + 1), *(pair[d] for pair in window))
        ]
        fields = _TYPES[large.dtype], relu, large.size(0), large.size(3), *axes
        self._call(kernel, "i15q", fields, tensors)

    def pool(self, x, window, relu, out, places):
        self._pool(4, x, out, window, relu, [x, out, places])

    def unpool(self, grad, places, window, out):
        self._pool(5, out, grad, window, False, [grad, out, places])

    def fold(self, places, bits, packed, unfolds):
        self._call(6, "3q", (places.numel(), bits, unfolds), [places, packed])

    def norm(self, formula, a, b, source, momentum, eps, samples, group, is_backward, tensors):
        x, statistics, other, weight, bias, mean, var, out, gated, *rest = tensors
        is_narrow = any(t is not None and t.itemsize == 2 for t in (weight, rest[0]))
        geometry = samples, len(x) // samples, *x.shape[1:], group
        fields = (
            self.formulas.index(formula),
            a,
            b,
            _TYPES[x.dtype],
            source,
            is_narrow,
            *geometry,
            0,
            0,
            momentum,
            eps,
        )
        pointers = [x, statistics, None, other, weight, bias, mean, var, out, gated, *rest]
        self._call(7 + is_backward, "i2d3i7q2d", fields, pointers)
