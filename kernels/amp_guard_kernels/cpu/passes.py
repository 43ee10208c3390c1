"""The vector passes over a block of float16, bfloat16 or float32 values.

A block is `STRIPS` runs of `length` bytes that start `gap` bytes apart, because one core draws
more from memory by reading several distant places at once. The next block continues each strip.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp_guard_kernels.cpu.compiling import intrinsic
from amp_guard_kernels.cpu.primitives import BLOCK_BYTES
from amp_guard_kernels.cpu.vectors import CACHE_LINE, F32, F64, I32, I64, Emitter, Value, filled
from amp_guard_kernels.formats import BFLOAT16, DTYPES, FLOAT16, FLOAT32

STRIPS = 4
STRIP_BYTES = BLOCK_BYTES // STRIPS  # the longest; a length must be a multiple of `CACHE_LINE`
_VECTOR_BYTES = 32
_FLOATS = ir.VectorType(F32, _VECTOR_BYTES // 4)
_BLOCK = [types.int64] * 4  # address, length, gap, code


class _Block:
    """Emits the walk over a block of one format."""

    def __init__(self, e: Emitter, address: Value, length: Value, gap: Value, code: int) -> None:
        self.e, self.code, self.bits = e, code, 8 * DTYPES[code].itemsize
        self.integers = ir.VectorType(ir.IntType(self.bits), 8 * _VECTOR_BYTES // self.bits)
        self._address, self._length, self._gap = address, length, gap

    def each_line(
        self, state: Sequence[Value], visit: Callable[..., Sequence[Value]], half: int | None = None
    ) -> list[Value]:
        """`state = visit(address, *state)` for each cache line.

        Of two passes over a block, each prefetches one `half` of the next, so memory is never idle.
        """
        e, b = self.e, self.e.b

        def body(offset: Value, *state: Value) -> Sequence[Value]:
            result: Sequence[Value] = state
            for strip in range(STRIPS):
                start = b.add(self._address, b.mul(self._gap, I64(strip)))
                if strip % 2 == half:
                    e.prefetch(b.add(start, offset), STRIP_BYTES)
                result = visit(b.add(start, offset), *result)
            return result

        return e.loop(I64(0), self._length, CACHE_LINE, state, body)

    def patterns(self, line: Value) -> list[Value]:
        return [self.e.load(line, self.integers, at) for at in range(0, CACHE_LINE, _VECTOR_BYTES)]

    def floats(self, line: Value) -> Iterator[Value]:
        """A line's values in float32, in any order."""
        e, b = self.e, self.e.b
        if self.code == BFLOAT16:  # a shift and a mask are cheaper than widening in order
            words = ir.VectorType(I32, _FLOATS.count)
            for offset in range(0, CACHE_LINE, _VECTOR_BYTES):
                pairs = e.load(line, words, offset)
                yield b.bitcast(b.shl(pairs, filled(words, 16)), _FLOATS)
                yield b.bitcast(b.and_(pairs, filled(words, -1 << 16)), _FLOATS)
            return
        kind = ir.VectorType(self.integers.element, _FLOATS.count)
        for offset in range(0, CACHE_LINE, _FLOATS.count * self.bits // 8):
            yield e.widen(e.load(line, kind, offset), self.code)

    def value_of(self, pattern: Value) -> Value:
        e, b = self.e, self.e.b
        return b.fpext(b.bitcast(e.widen(e.splat(pattern, 1), self.code), F32), F64)


def _for_each_format(build: Callable[..., list[Value]]) -> Callable[..., Value]:
    """The code of an intrinsic that takes a block, and returns what `build(block, ...)` does."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Value:
        address, length, gap, code, *others = args
        e, result = Emitter(context, b), signature.return_type
        slot = cgutils.alloca_once(b, context.get_value_type(result))
        for case in e.cases(code, (FLOAT16, BFLOAT16, FLOAT32)):
            values = build(_Block(e, address, length, gap, case), *others)
            b.store(context.make_tuple(b, result, values), slot)
        return b.load(slot)

    return emit


@intrinsic
def extremes(typing: Any, address: Any, length: Any, gap: Any, code: Any) -> Any:
    """The maximum, the minimum, the number of positive values, and the smallest magnitude's bits.

    If any value is not finite then one of the extremes is not, and the count means nothing.
    """
    return types.UniTuple(types.float64, 4)(*_BLOCK), _for_each_format(_extremes)


def _extremes(block: _Block) -> list[Value]:
    e, b, kind = block.e, block.e.b, block.integers
    zero, sign = filled(kind, 0), -(1 << block.bits - 1)
    signless = filled(kind, ~sign)

    def visit(line: Value, smax: Value, umax: Value, least: Value, positives: Value) -> list[Value]:
        for x in block.patterns(line):
            smax = e.call("smax", smax, x)
            umax = e.call("umax", umax, x)
            least = e.call("umin", least, b.and_(x, signless))
            positives = b.sub(positives, b.sext(b.icmp_signed(">", x, zero), kind))
        return [smax, umax, least, positives]

    state = block.each_line([filled(kind, sign), zero, signless, zero], visit, 0)
    smax, umax, least, positives = map(e.reduce, ("smax", "umax", "umin", "add"), state)
    # As integers, positive floats keep their order and negative ones reverse it. If either sign
    # is absent, the extreme on its side is the value nearest zero.
    high = b.select(
        b.icmp_signed(">=", smax, kind.element(0)), smax, b.or_(least, least.type(sign))
    )
    low = b.select(b.icmp_signed("<", umax, kind.element(0)), umax, least)
    return [*map(block.value_of, (high, low)), b.uitofp(positives, F64), b.uitofp(least, F64)]


@intrinsic
def count_zeros(typing: Any, address: Any, length: Any, gap: Any, code: Any) -> Any:
    return types.UniTuple(types.float64, 1)(*_BLOCK), _for_each_format(_count_zeros)


def _count_zeros(block: _Block) -> list[Value]:
    e, b, zero = block.e, block.e.b, filled(block.integers, 0)

    def visit(line: Value, zeros: Value) -> list[Value]:
        for x in block.patterns(line):
            zeros = b.sub(zeros, b.sext(b.icmp_signed("==", b.add(x, x), zero), block.integers))
        return [zeros]

    return [b.uitofp(e.reduce("add", *block.each_line([zero], visit)), F64)]


@intrinsic
def plain_sums(typing: Any, address: Any, length: Any, gap: Any, code: Any) -> Any:
    """`sums` with a scale of 1 and a centre of 0."""
    return types.UniTuple(types.float64, 3)(*_BLOCK), _for_each_format(_sums)


@intrinsic
def sums(
    typing: Any, address: Any, length: Any, gap: Any, code: Any, scale: Any, centre: Any
) -> Any:
    """With d = x * scale - centre: the sums of d, of d * d and of |x|.

    `scale` and `centre` must be float32 values. The lanes add in float32.
    """
    result = types.UniTuple(types.float64, 3)
    return result(*_BLOCK, types.float64, types.float64), _for_each_format(_sums)


def _sums(block: _Block, scale: Value = None, centre: Value = None) -> list[Value]:
    e, b = block.e, block.e.b
    if scale is not None:
        scale = e.splat(b.fptrunc(scale, F32), _FLOATS.count)
        shift = e.splat(b.fneg(b.fptrunc(centre, F32)), _FLOATS.count)

    def visit(line: Value, total: Value, magnitudes: Value, *chains: Value) -> list[Value]:
        squares = list(chains)
        values = block.floats(line)
        # Adding in pairs, and squares in turns, hides latency without running out of registers.
        for pair in zip(values, values, strict=True):
            deviations = [x if scale is None else e.call("fmuladd", x, scale, shift) for x in pair]
            total = b.fadd(total, b.fadd(*deviations))
            magnitudes = b.fadd(magnitudes, b.fadd(*(e.call("fabs", x) for x in pair)))
            for d in deviations:
                squares.append(e.call("fmuladd", d, d, squares.pop(0)))
        return [total, magnitudes, *squares]

    total, magnitudes, *squares = block.each_line([filled(_FLOATS, 0.0)] * 6, visit, 1)
    return [e.total(total), e.total(functools.reduce(b.fadd, squares)), e.total(magnitudes)]


@intrinsic
def peak_and_squares(typing: Any, address: Any, length: Any, gap: Any, code: Any) -> Any:
    """The largest magnitude or NaN, from the bits, and the sum of the squares in float32 lanes."""
    return types.UniTuple(types.float64, 2)(*_BLOCK), _for_each_format(_peak_and_squares)


def _peak_and_squares(block: _Block) -> list[Value]:
    e, b = block.e, block.e.b
    signless = filled(block.integers, (1 << block.bits - 1) - 1)

    def visit(line: Value, best: Value, *chains: Value) -> list[Value]:
        for x in block.patterns(line):
            best = e.call("smax", best, b.and_(x, signless))
        squares = list(chains)
        for x in block.floats(line):
            squares.append(e.call("fmuladd", x, x, squares.pop(0)))
        return [best, *squares]

    state = [filled(block.integers, 0), *[filled(_FLOATS, 0.0)] * 8]
    best, *squares = block.each_line(state, visit)
    return [block.value_of(e.reduce("smax", best)), e.total(functools.reduce(b.fadd, squares))]
