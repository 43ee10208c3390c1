"""The statistics scan. Each block is summarised while it is in the cache, then merged."""

import math
from typing import Any

import numpy as np

from amp_guard_kernels import formats
from amp_guard_kernels import rows as r
from amp_guard_kernels.cpu.compiling import helper, kernel
from amp_guard_kernels.cpu.moments import clamp, merge_into, scale_for
from amp_guard_kernels.cpu.passes import (
    STRIP_BYTES,
    STRIPS,
    count_zeros,
    extremes,
    plain_sums,
    sums,
)
from amp_guard_kernels.cpu.primitives import (
    INF_BITS,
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
from amp_guard_kernels.rows import Rows
from amp_guard_kernels.table import CURRENT, FORMAT, PIECES_END

# Tensors shorter than this are summed in float64, which costs less than the call around it.
_SHORTEST_FAST = 1024
_LARGEST_FAST = 2.0**110  # below this, a block's magnitudes add up within float32
# With a peak between these, float32 holds the squares of a block's deviations as they are.
_SMALLEST_UNSCALED, _LARGEST_UNSCALED = 2.0**-30, 2.0**50


@helper
def _summarise_fast(part: Any, address: int, length: int, gap: int, code: int) -> bool:
    """Summarise a block in float32 lanes, unless it holds a huge or non-finite value.

    On entry, `part` holds the previous block, whose mean is the guess at this one's.
    """
    count = STRIPS * length // size_of(code)
    high, low, positives, least = extremes(address, length, gap, code)
    largest = larger_peak(high, low)
    if not largest < _LARGEST_FAST:
        return False
    zeros = count_zeros(address, length, gap, code)[0] if least == 0 else 0.0
    mean, abs_mean, spread = high, largest, 0.0
    if high > low:
        ordinary = _SMALLEST_UNSCALED < largest < _LARGEST_UNSCALED
        scale = 1.0 if ordinary else scale_for(largest, 126)
        mean, spread, tries = part[r.MEAN], part[r.SPREAD], 3
        while tries:
            # Data around zero is left alone, since subtracting would only round it.
            centre = pick(abs(mean) > spread, clamp(mean, low, high), 0.0)
            centre = np.float64(np.float32(centre * scale))
            if ordinary and centre == 0:
                total, squares, magnitudes = plain_sums(address, length, gap, code)
            else:
                total, squares, magnitudes = sums(address, length, gap, code, scale, centre)
            offset = total / count
            variance = clamp(squares / count - offset * offset, 0.0, math.inf)
            mean, spread = (centre + offset) / scale, math.sqrt(variance) / scale
            abs_mean = magnitudes / count
            # Far from the centre, that subtraction cancels. Go again from the mean just found.
            tries = pick(offset * offset > 4 * variance, tries - 1, 0)
    part[r.PEAK], part[r.MAX], part[r.MIN] = largest, high, low
    part[r.NAN] = part[r.POS_INF] = part[r.NEG_INF] = part[r.MAX_REST] = part[r.MIN_REST] = 0.0
    part[r.ZERO], part[r.NEGATIVE], part[r.POSITIVE] = zeros, count - zeros - positives, positives
    part[r.MEAN], part[r.ABS_MEAN], part[r.SPREAD] = mean, abs_mean, spread
    return True


@helper
def _summarise(part: Any, values: Any, count: int) -> None:
    """Summarise a block of float64 values, whatever they are."""
    high_key, low_key = -SIGNLESS, SIGNLESS
    signs, specials = 0, 0
    for index in range(count):
        bits = bits_of(values[index])
        size = bits & SIGNLESS
        key, finite = pick(bits < 0, -size, size), size < INF_BITS
        high_key = max(high_key, pick(finite, key, -SIGNLESS))
        low_key = min(low_key, pick(finite, key, SIGNLESS))
        # Several counts share a word, to need fewer vector registers.
        signs += pick(key > 0, 1, 0) + pick(key < 0, 1 << 32, 0) & pick(finite, -1, 0)
        specials += pick(size > INF_BITS, 1, 0) + pick(key == INF_BITS, 1 << 16, 0)
        specials += pick(key == -INF_BITS, 1 << 32, 0)
    nans, pos_infs, neg_infs = specials & 0xFFFF, specials >> 16 & 0xFFFF, specials >> 32
    n = count - nans - pos_infs - neg_infs
    high = math.copysign(from_bits(abs(high_key)), high_key)
    low = math.copysign(from_bits(abs(low_key)), low_key)
    largest = larger_peak(high, low)
    part[r.PEAK] = pick(nans > 0, math.nan, pick(n < count, math.inf, largest))
    part[r.NAN], part[r.POS_INF], part[r.NEG_INF] = nans, pos_infs, neg_infs
    part[r.POSITIVE], part[r.NEGATIVE] = signs & 0xFFFF, signs >> 32
    part[r.ZERO] = n - part[r.POSITIVE] - part[r.NEGATIVE]
    part[r.MAX], part[r.MIN], part[r.MAX_REST], part[r.MIN_REST] = high, low, 0.0, 0.0
    if n == 0:
        return

    scale = scale_for(largest, 1022)
    total = magnitudes = squares = 0.0
    for index in range(count):
        x = pick(abs(values[index]) < math.inf, values[index] * scale, 0.0)
        total, magnitudes = accumulate(total, x), accumulate(magnitudes, abs(x))
    mean = clamp(total / n, low * scale, high * scale)
    for index in range(count):
        d = pick(abs(values[index]) < math.inf, values[index] * scale - mean, 0.0)
        squares = accumulate(squares, d * d)
    part[r.MEAN] = mean / scale
    part[r.ABS_MEAN] = clamp(magnitudes / n / scale, 0.0, largest)
    part[r.SPREAD] = clamp(math.sqrt(squares / n) / scale, 0.0, largest)


@helper
def _add_rests(part: Any, words: Any, count: int, unsigned: bool) -> None:
    """Record what float64 rounded off the extremes of a block of 64-bit integers."""
    flip = pick(unsigned, -SIGNLESS - 1, 0)
    high = low = words[0] ^ flip
    for index in range(count):
        high, low = max(high, words[index] ^ flip), min(low, words[index] ^ flip)
    bias = pick(unsigned, 1 << 31, 0)
    part[r.MAX_REST] = ((high >> 32) + bias) * 2.0**32 - part[r.MAX] + (high & 0xFFFFFFFF)
    part[r.MIN_REST] = ((low >> 32) + bias) * 2.0**32 - part[r.MIN] + (low & 0xFFFFFFFF)


@helper
def _add_in_float64(row: Any, part: Any, address: int, count: int, code: int, buffer: int) -> None:
    while count:
        step = pick(count < DECODED, count, DECODED)
        _summarise(part, doubles_at(decode(address, step, code, buffer)), step)
        if (code == formats.INT64) | (code == formats.UINT64):
            _add_rests(part, words_at(address), step, code == formats.UINT64)
        merge_into(row, part)
        address, count = address + step * size_of(code), count - step


@kernel
def scan_stats(table_address: int, rows: Rows) -> None:
    table, raw, wide, part = words_at(table_address), scratch(), scratch(), doubles_at(scratch())
    tensor = 0
    while True:
        tensor, piece, start, stop = claim(table, tensor)
        if piece < 0:
            return
        row = row_of(rows, piece)
        code = cell(table, CURRENT + FORMAT, tensor)
        size = size_of(code)
        fast = (code <= formats.FLOAT32) & (stop - start >= _SHORTEST_FAST)
        part[r.MEAN] = part[r.SPREAD] = 0.0
        while start < stop:
            count = span_of(table, tensor, stop - start)
            address = fetch(table, CURRENT, tensor, start, count, raw)
            start += count
            gap = pick(fast, count * size // STRIPS & -CACHE_LINE, 0)
            at, end = address, address + gap
            while at < end:
                length = pick(end - at < STRIP_BYTES, end - at, STRIP_BYTES)
                if _summarise_fast(part, at, length, gap, code):
                    merge_into(row, part)
                else:
                    for strip in range(STRIPS):
                        _add_in_float64(row, part, at + strip * gap, length // size, code, wide)
                at += length
            rest = count - STRIPS * gap // size
            _add_in_float64(row, part, address + STRIPS * gap, rest, code, wide)


@kernel
def merge_pieces(table_address: int, pieces: Rows, rows: Rows) -> None:
    table = words_at(table_address)
    tensor = piece = 0
    while piece < len(pieces):
        tensor += cell(table, PIECES_END, tensor) == piece
        row = row_of(rows, tensor)
        merge_into(row, row_of(pieces, piece))
        piece += 1
