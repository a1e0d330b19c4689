"""The Triton kernels.

Every size is an int64 that Triton may not specialise on, so one compilation serves all
shapes. Constants arrive as the bits of a double, because Triton compiles a Python float
as float32. bfloat16 arrives as int16 and is rounded here, as the interpreter, under
which these are tested, rounds it wrongly.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, and has none for a pointer or a block.

import functools
import types

import triton
import triton.language as tl


@triton.jit
def _widen(x):
    if x.dtype == tl.int16:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def _narrow(x, pointer):
    if pointer.dtype.element_ty == tl.int16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        x = tl.where(x != x, 0x7FC0, rounded)
    return x.to(pointer.dtype.element_ty)


@triton.jit
def _constant(bits, like):
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(like.dtype)


@triton.jit
def _where(condition, chosen, other):
    return tl.where(condition, chosen, other)


@triton.jit
def _rectify(x):
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop NaN.


@functools.cache
def compiled(expression):
    """An expression of formulas.py, with Triton's words in the place of PyTorch's."""
    words = {"where": _where, "rectify": _rectify, "Tensor": tl.tensor, "Result": None, "tl": tl}
    return triton.jit(types.FunctionType(expression.__code__, {**words, "__name__": __name__}))


@triton.jit
def _store_bits(mask, byte, bit, count):
    packed = tl.sum(bit.to(tl.int32) << tl.arange(0, 8)[None, :], axis=1)
    tl.store(mask + byte, packed.to(tl.uint8), byte * 8 < count)


@triton.jit
def _map_block(
    x,
    other,
    out,
    mask,
    byte,
    count,
    repeat,
    period,
    a,
    b,
    FORMULA: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    OTHER: tl.constexpr,
    WHOLE: tl.constexpr,
):
    lane = tl.arange(0, 8)[None, :]
    at = byte[:, None] * 8 + lane
    inside = tl.full(at.shape, True, tl.int1) if WHOLE else at < count
    value = _widen(tl.load(x + at, inside))
    second, bit = value, inside
    if OTHER == "same":
        second = _widen(tl.load(other + at, inside))
    elif OTHER == "broadcast":
        second = _widen(tl.load(other + at // repeat % period))
    if READS:
        bit = (tl.load(mask + byte, byte * 8 < count).to(tl.int32)[:, None] >> lane & 1) != 0
    value, bit = FORMULA(value, second, _constant(a, value), _constant(b, value), bit)
    tl.store(out + at, _narrow(value, out), inside)
    if WRITES:
        _store_bits(mask, byte, bit & inside, count)


@triton.jit(do_not_specialize=["count", "repeat", "period", "a", "b"])
def map_kernel(
    x,
    other,
    out,
    mask,
    count: tl.int64,
    repeat: tl.int64,
    period: tl.int64,
    a: tl.int64,
    b: tl.int64,
    FORMULA: tl.constexpr,
    READS: tl.constexpr,
    WRITES: tl.constexpr,
    OTHER: tl.constexpr,
    BYTES: tl.constexpr,
):
    first = tl.program_id(0).to(tl.int64) * BYTES
    byte = first + tl.arange(0, BYTES)
    # Only a block with no bounds check gets 16-byte loads, since count may be any number.
    data = x, other, out, mask, byte, count, repeat, period, a, b
    if (first + BYTES) * 8 <= count:
        _map_block(*data, FORMULA, READS, WRITES, OTHER, True)
    else:
        _map_block(*data, FORMULA, READS, WRITES, OTHER, False)


@triton.jit(do_not_specialize=["count", "invert"])
def pack_kernel(flags, mask, count: tl.int64, invert: tl.int64, BYTES: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BYTES
    byte = first + tl.arange(0, BYTES)
    at = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    if (first + BYTES) * 8 <= count:  # noqa: SIM108  Triton needs the statement.
        flag = tl.load(flags + at)
    else:
        flag = tl.load(flags + at, at < count)
    _store_bits(mask, byte, ((flag != 0) != (invert != 0)) & (at < count), count)
