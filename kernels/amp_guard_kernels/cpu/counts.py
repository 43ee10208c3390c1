"""The scans whose rows simply add up: values in a range, change, and exponents."""

import math

from amp_guard_kernels import rows as r
from amp_guard_kernels.cpu.compiling import kernel
from amp_guard_kernels.cpu.primitives import (
    INF_BITS,
    SIGNLESS,
    accumulate,
    bits_of,
    pick,
    row_of,
    scratch,
    words_at,
)
from amp_guard_kernels.cpu.reading import DECODED, claim, read
from amp_guard_kernels.rows import Rows
from amp_guard_kernels.table import CURRENT, PREVIOUS

_EXPONENTS_WIDTH = r.WIDTHS[r.Kind.EXPONENTS]
# Neighbours tend to share a bin, and each increment of one counter waits for the one before.
_COPIES = 4


@kernel
def scan_range(table_address: int, rows: Rows, low: float, high: float) -> None:
    table, raw, wide = words_at(table_address), scratch(), scratch()
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        inside = 0
        while start < stop:
            count = pick(stop - start < DECODED, stop - start, DECODED)
            values = read(table, CURRENT, tensor, start, count, raw, wide)
            for index in range(count):
                inside += (values[index] >= low) & (values[index] <= high)
            start += count
        row_of(rows, piece)[0] = inside


@kernel
def scan_change(table_address: int, rows: Rows, rtol: float, atol: float, equal_nan: bool) -> None:
    table = words_at(table_address)
    raw, wide, other_raw, other_wide = scratch(), scratch(), scratch(), scratch()
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        row = row_of(rows, piece)
        while start < stop:
            count = pick(stop - start < DECODED, stop - start, DECODED)
            current = read(table, CURRENT, tensor, start, count, raw, wide)
            previous = read(table, PREVIOUS, tensor, start, count, other_raw, other_wide)
            distances = sizes = 0.0
            changed = bad_previous = bad_current = 0
            for index in range(count):
                new, old = current[index], previous[index]
                new_finite, old_finite = abs(new) < math.inf, abs(old) < math.inf
                both = new_finite & old_finite
                same = (new == old) | (equal_nan & (new != new) & (old != old))
                distances = accumulate(distances, pick(both, abs(new - old), 0.0))
                sizes = accumulate(sizes, pick(both, abs(old), 0.0))
                changed += pick(both, abs(new - old) > atol + rtol * abs(old), not same)
                bad_previous += not old_finite
                bad_current += not new_finite
            row[r.SUM_ABS_CHANGE] += distances
            row[r.SUM_ABS_PREVIOUS] += sizes
            row[r.NUM_CHANGED] += changed
            row[r.NON_FINITE_PREVIOUS] += bad_previous
            row[r.NON_FINITE_CURRENT] += bad_current
            start += count


@kernel
def scan_exponents(table_address: int, rows: Rows) -> None:
    table, raw, wide = words_at(table_address), scratch(), scratch()
    slots, counters = words_at(scratch()), words_at(scratch())
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        for slot in range(_EXPONENTS_WIDTH * _COPIES):
            counters[slot] = 0
        while start < stop:
            count = pick(stop - start < DECODED, stop - start, DECODED)
            values = read(table, CURRENT, tensor, start, count, raw, wide)
            for index in range(count):
                size = bits_of(values[index]) & SIGNLESS
                exponent = min(max((size >> 52) - 1023, r.MIN_EXPONENT), r.MAX_EXPONENT)
                column = pick(size == 0, r.EXPONENT_ZEROS, exponent + r.EXPONENT_OFFSET)
                column = pick(size >= INF_BITS, r.EXPONENT_NON_FINITE, column)
                slots[index] = column * _COPIES + (index & _COPIES - 1)
            for index in range(count):
                counters[slots[index]] += 1
            start += count
        row = row_of(rows, piece)
        for slot in range(_EXPONENTS_WIDTH * _COPIES):
            row[slot // _COPIES] += counters[slot]
