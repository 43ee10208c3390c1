"""The vector passes over a block of float16, bfloat16 or float32 values.

They prefetch the next block as they go, so memory is read once and is never idle. The two passes
of a statistics scan take half of it each.
"""

import functools
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp_guard_kernels.cpu.compiling import intrinsic
from amp_guard_kernels.cpu.primitives import BLOCK_BYTES
from amp_guard_kernels.cpu.vectors import CACHE_LINE, F32, F64, I32, I64, Emitter, Value, filled
from amp_guard_kernels.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32

STEP_BYTES = 2 * CACHE_LINE  # a block's length must be a multiple of this
_VECTOR_BYTES = 32
_NORM_AHEAD = 4096
_FORMATS = FLOAT16, BFLOAT16, FLOAT32


def _prefetch_half(e: Emitter, block: Value, at: Value, half: int) -> None:
    progress = e.b.lshr(e.b.sub(at, block), I64(1))
    e.prefetch(e.b.add(block, progress), BLOCK_BYTES + half * BLOCK_BYTES // 2)


@intrinsic
def extremes_and_signs(typing: Any, address: Any, length: Any, code: Any) -> Any:
    """The maximum, the minimum, and the numbers of zero and of positive values, from the bits.

    If any value is not finite then one of the extremes is not, and the counts mean nothing.
    """
    result = types.UniTuple(types.float64, 4)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address, length, code = args
        e = Emitter(context, b)
        slot = cgutils.alloca_once(b, context.get_value_type(result))
        for case in e.cases(code, _FORMATS):
            values = _extremes_and_signs(e, address, b.add(address, length), case)
            b.store(context.make_tuple(b, result, values), slot)
        return b.load(slot)

    return result(*[types.int64] * 3), emit


def _extremes_and_signs(e: Emitter, start: Value, stop: Value, code: int) -> list[Value]:
    b, size = e.b, DTYPES[code].itemsize
    kind = ir.VectorType(ir.IntType(8 * size), _VECTOR_BYTES // size)
    zero, sign = filled(kind, 0), -(1 << 8 * size - 1)

    def body(at: Value, *state: Value) -> list[Value]:
        smax, umax, umin, zeros, positives = state
        _prefetch_half(e, start, at, 0)
        for offset in range(0, STEP_BYTES, _VECTOR_BYTES):
            x = e.load(at, kind, offset)
            smax = e.call("smax", smax, x)
            umax = e.call("umax", umax, x)
            umin = e.call("umin", umin, x)
            zeros = b.sub(zeros, b.sext(b.icmp_signed("==", b.add(x, x), zero), kind))
            positives = b.sub(positives, b.sext(b.icmp_signed(">", x, zero), kind))
        return [smax, umax, umin, zeros, positives]

    state = e.loop(
        start, stop, STEP_BYTES, [filled(kind, sign), zero, filled(kind, -1), zero, zero], body
    )
    smax, umax, umin, zeros, positives = map(
        e.reduce, ("smax", "umax", "umin", "add", "add"), state
    )
    # As integers, positive floats keep their order and negative ones reverse it. If either sign
    # is absent, the extreme on its side is the value nearest zero.
    high = b.select(b.icmp_signed(">=", smax, kind.element(0)), smax, umin)
    low = b.select(b.icmp_signed("<", umax, kind.element(0)), umax, umin)
    extremes = [b.bitcast(e.widen(e.splat(bits, 1), code), F32) for bits in (high, low)]
    return [*(b.fpext(x, F64) for x in extremes), b.uitofp(zeros, F64), b.uitofp(positives, F64)]


@intrinsic
def sums(typing: Any, address: Any, length: Any, code: Any, scale: Any, centre: Any) -> Any:
    """With d = x * scale - centre: the sums of d, of d * d and of |x|.

    `scale` and `centre` must be float32 values. The lanes add in float32.
    """
    result = types.UniTuple(types.float64, 3)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address, length, code, scale, centre = args
        e = Emitter(context, b)
        slot = cgutils.alloca_once(b, context.get_value_type(result))
        for case in e.cases(code, _FORMATS):
            values = _sums(e, address, b.add(address, length), case, scale, centre)
            b.store(context.make_tuple(b, result, values), slot)
        return b.load(slot)

    return result(*[types.int64] * 3, types.float64, types.float64), emit


def _sums(
    e: Emitter, start: Value, stop: Value, code: int, scale: Value, centre: Value
) -> list[Value]:
    b = e.b
    floats = ir.VectorType(F32, _VECTOR_BYTES // 4)
    scale = e.splat(b.fptrunc(scale, F32), floats.count)
    shift = e.splat(b.fneg(b.fptrunc(centre, F32)), floats.count)

    def body(at: Value, total: Value, magnitudes: Value, *chains: Value) -> list[Value]:
        _prefetch_half(e, start, at, 1)
        squares = list(chains)
        values = _load_floats(e, at, code, floats)
        # Adding in pairs, and squares in turns, hides latency without running out of registers.
        for pair in zip(values, values, strict=True):
            deviations = [e.call("fmuladd", x, scale, shift) for x in pair]
            total = b.fadd(total, b.fadd(*deviations))
            magnitudes = b.fadd(magnitudes, b.fadd(*(e.call("fabs", x) for x in pair)))
            for d in deviations:
                squares.append(e.call("fmuladd", d, d, squares.pop(0)))
        return [total, magnitudes, *squares]

    total, magnitudes, *squares = e.loop(start, stop, STEP_BYTES, [filled(floats, 0.0)] * 6, body)
    return [e.total(total), e.total(functools.reduce(b.fadd, squares)), e.total(magnitudes)]


@intrinsic
def peak_and_squares(typing: Any, address: Any, length: Any, code: Any) -> Any:
    """The largest magnitude or NaN, from the bits, and the sum of the squares in float32 lanes."""
    result = types.UniTuple(types.float64, 2)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        address, length, code = args
        e = Emitter(context, b)
        slot = cgutils.alloca_once(b, context.get_value_type(result))
        for case in e.cases(code, _FORMATS):
            values = _peak_and_squares(e, address, b.add(address, length), case)
            b.store(context.make_tuple(b, result, values), slot)
        return b.load(slot)

    return result(*[types.int64] * 3), emit


def _peak_and_squares(e: Emitter, start: Value, stop: Value, code: int) -> list[Value]:
    b, size = e.b, DTYPES[code].itemsize
    kind = ir.VectorType(ir.IntType(8 * size), _VECTOR_BYTES // size)
    floats = ir.VectorType(F32, _VECTOR_BYTES // 4)
    signless = filled(kind, (1 << 8 * size - 1) - 1)

    def body(at: Value, best: Value, *chains: Value) -> list[Value]:
        for offset in range(0, STEP_BYTES, CACHE_LINE):
            e.prefetch(at, _NORM_AHEAD + offset)
        for offset in range(0, STEP_BYTES, _VECTOR_BYTES):
            best = e.call("smax", best, b.and_(e.load(at, kind, offset), signless))
        squares = list(chains)
        for x in _load_floats(e, at, code, floats):
            squares.append(e.call("fmuladd", x, x, squares.pop(0)))
        return [best, *squares]

    state = [filled(kind, 0), *[filled(floats, 0.0)] * (STEP_BYTES // size // floats.count)]
    best, *squares = e.loop(start, stop, STEP_BYTES, state, body)
    peak = b.bitcast(e.widen(e.splat(e.reduce("smax", best), 1), code), F32)
    return [b.fpext(peak, F64), e.total(functools.reduce(b.fadd, squares))]


def _load_floats(e: Emitter, at: Value, code: int, floats: ir.VectorType) -> Iterator[Value]:
    """One step's values in float32, in any order."""
    b = e.b
    if code == BFLOAT16:  # a shift and a mask are cheaper than widening in order
        words = ir.VectorType(I32, floats.count)
        for offset in range(0, STEP_BYTES, _VECTOR_BYTES):
            pairs = e.load(at, words, offset)
            yield b.bitcast(b.shl(pairs, filled(words, 16)), floats)
            yield b.bitcast(b.and_(pairs, filled(words, -1 << 16)), floats)
        return
    size = DTYPES[code].itemsize
    for offset in range(0, STEP_BYTES, floats.count * size):
        yield e.widen(e.load(at, ir.VectorType(ir.IntType(8 * size), floats.count), offset), code)
