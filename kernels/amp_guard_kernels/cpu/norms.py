"""The scan for the largest magnitude and the sum of the squares, in one pass."""

from typing import Any

from amp_guard_kernels.cpu.compiling import helper, kernel
from amp_guard_kernels.cpu.passes import STRIP_BYTES, STRIPS, peak_and_squares
from amp_guard_kernels.cpu.primitives import (
    SIGNLESS,
    accumulate,
    bits_of,
    doubles_at,
    from_bits,
    larger_peak,
    pick,
    row_of,
    scratch,
    words_at,
)
from amp_guard_kernels.cpu.reading import DECODED, cell, claim, decode, fetch, size_of, span_of
from amp_guard_kernels.cpu.vectors import CACHE_LINE
from amp_guard_kernels.formats import FLOAT32
from amp_guard_kernels.rows import PEAK, SQUARES, Rows
from amp_guard_kernels.table import CURRENT, FORMAT

# With a peak between these, float32 holds every square of a block that matters, and their sum.
_SMALLEST_FAST, _LARGEST_FAST = 2.0**-45, 2.0**55


@helper
def _add_in_float64(row: Any, address: int, count: int, code: int, buffer: int) -> None:
    largest, squares = 0, 0.0
    while count:
        step = pick(count < DECODED, count, DECODED)
        values = doubles_at(decode(address, step, code, buffer))
        for index in range(step):
            largest = max(largest, bits_of(values[index]) & SIGNLESS)
            squares = accumulate(squares, values[index] * values[index])
        address, count = address + step * size_of(code), count - step
    row[PEAK] = larger_peak(row[PEAK], from_bits(largest))
    row[SQUARES] += squares


@kernel
def scan_norms(table_address: int, rows: Rows) -> None:
    table, raw, wide = words_at(table_address), scratch(), scratch()
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        row = row_of(rows, piece)
        code = cell(table, CURRENT + FORMAT, tensor)
        size = size_of(code)
        while start < stop:
            count = span_of(table, tensor, stop - start)
            address = fetch(table, CURRENT, tensor, start, count, raw)
            start += count
            gap = pick(code <= FLOAT32, count * size // STRIPS & -CACHE_LINE, 0)
            at, end = address, address + gap
            while at < end:
                length = pick(end - at < STRIP_BYTES, end - at, STRIP_BYTES)
                peak, squares = peak_and_squares(at, length, gap, code)
                if (0 < peak < _SMALLEST_FAST) | (peak > _LARGEST_FAST):
                    for strip in range(STRIPS):
                        _add_in_float64(row, at + strip * gap, length // size, code, wide)
                else:
                    row[PEAK] = larger_peak(row[PEAK], peak)
                    row[SQUARES] += squares
                at += length
            _add_in_float64(row, address + STRIPS * gap, count - STRIPS * gap // size, code, wide)
