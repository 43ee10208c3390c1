"""The scan for the largest magnitude and the sum of the squares, in one pass."""

from typing import Any

from amp_guard_kernels.cpu.compiling import helper, kernel
from amp_guard_kernels.cpu.passes import STEP_BYTES, peak_and_squares
from amp_guard_kernels.cpu.primitives import (
    BLOCK_BYTES,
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
from amp_guard_kernels.cpu.reading import DECODED, cell, claim, decode, fetch, size_of
from amp_guard_kernels.formats import FLOAT32
from amp_guard_kernels.rows import PEAK, SQUARES, Rows
from amp_guard_kernels.table import CURRENT, FORMAT

# With a peak between these, float32 holds every square of a block that matters, and their sum.
_SMALLEST_FAST, _LARGEST_FAST = 2.0**-45, 2.0**55


@helper
def _add(row: Any, values: Any, count: int) -> None:
    """Add a block of float64 values, whatever they are."""
    largest, squares = 0, 0.0
    for index in range(count):
        largest = max(largest, bits_of(values[index]) & SIGNLESS)
        squares = accumulate(squares, values[index] * values[index])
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
        block = BLOCK_BYTES // size
        while start < stop:
            count = pick(stop - start < block, stop - start, block)
            address = fetch(table, CURRENT, tensor, start, count, raw)
            start += count
            length = count * size & -STEP_BYTES
            if code <= FLOAT32 and length:
                peak, squares = peak_and_squares(address, length, code)
                if not ((0 < peak < _SMALLEST_FAST) | (peak > _LARGEST_FAST)):
                    row[PEAK] = larger_peak(row[PEAK], peak)
                    row[SQUARES] += squares
                    address, count = address + length, count - length // size
            while count:
                step = pick(count < DECODED, count, DECODED)
                _add(row, doubles_at(decode(address, step, code, wide)), step)
                address, count = address + step * size, count - step
