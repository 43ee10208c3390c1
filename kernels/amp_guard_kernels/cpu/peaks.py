"""The finite-or-not scan: the unsigned maximum of the bits without their sign."""

from typing import Any

from llvmlite import ir
from numba import types

from amp_guard_kernels.cpu.compiling import helper, intrinsic, kernel
from amp_guard_kernels.cpu.primitives import (
    doubles_at,
    larger_peak,
    pick,
    row_of,
    scratch,
    words_at,
)
from amp_guard_kernels.cpu.reading import DECODED, cell, claim, decode, fetch, size_of, span_of
from amp_guard_kernels.cpu.vectors import CACHE_LINE, I64, Emitter, Value, filled
from amp_guard_kernels.formats import E5M2
from amp_guard_kernels.rows import Rows
from amp_guard_kernels.table import CURRENT, FORMAT

# One core draws more from memory by reading several distant places at once than from one.
_STREAMS = 6
_AHEAD = 256  # bytes


@intrinsic
def _store_largest(typing: Any, address: Any, count: Any, size: Any, target: Any) -> Any:
    """Write the largest sign-less pattern among `count` elements of `size` bytes to `target`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        address, count, size, target = args
        e = Emitter(context, b)
        length = b.mul(count, size)
        stop = b.add(address, length)
        gap = b.and_(b.udiv(length, I64(_STREAMS)), I64(-CACHE_LINE))
        lines = b.add(address, b.mul(gap, I64(_STREAMS)))
        singles = b.sub(stop, b.and_(length, I64(CACHE_LINE - 1)))

        def largest(start: Value, stop: Value, width: int, step: int, streams: int = 1) -> Value:
            kind = ir.VectorType(ir.IntType(8 * width), step // width)
            signless = filled(kind, (1 << 8 * width - 1) - 1)

            def body(at: Value, best: Value) -> list[Value]:
                for stream in range(streams):
                    line = b.add(at, b.mul(gap, I64(stream)))
                    if streams > 1:
                        e.prefetch(line, _AHEAD)
                    bits = e.load(line, kind)
                    best = e.call("smax", best, b.and_(bits, signless))
                return [best]

            return e.reduce("smax", *e.loop(start, stop, step, [filled(kind, 0)], body))

        for width in e.cases(size, (1, 2, 4, 8)):
            best = largest(address, b.add(address, gap), width, CACHE_LINE, _STREAMS)
            best = e.call("smax", best, largest(lines, singles, width, CACHE_LINE))
            e.store(e.call("smax", best, largest(singles, stop, width, width)), target)

    return types.void(*[types.int64] * 4), emit


@helper
def _peak(address: int, count: int, code: int) -> float:
    buffer, slot = scratch(), scratch()
    # The formats up to E5M2 are sign and magnitude with NaN on top. The rest are decoded first.
    direct = code <= E5M2
    peak, done = 0.0, 0
    while done < count:
        step = pick(direct or count - done < DECODED, count - done, DECODED)
        source = address + done * size_of(code)
        if not direct:
            source = decode(source, step, code, buffer)
        _store_largest(source, step, pick(direct, size_of(code), 8), slot)
        peak = larger_peak(peak, doubles_at(decode(slot, 1, code, buffer) if direct else slot)[0])
        done += step
    return peak


@kernel
def peak_at(address: int, count: int, code: int) -> float:
    return _peak(address, count, code)


@kernel
def scan_peaks(table_address: int, rows: Rows) -> None:
    table, buffer = words_at(table_address), scratch()
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        code = cell(table, CURRENT + FORMAT, tensor)
        while start < stop:
            count = span_of(table, tensor, stop - start)
            address = fetch(table, CURRENT, tensor, start, count, buffer)
            row_of(rows, piece)[0] = larger_peak(
                row_of(rows, piece)[0], _peak(address, count, code)
            )
            start += count
