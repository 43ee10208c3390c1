"""The statistics scan. Each block is summarised while it is in the cache, then merged."""

import math
from typing import Any

import numpy as np

from amp_guard_kernels import formats
from amp_guard_kernels import rows as r
from amp_guard_kernels.cpu.compiling import helper, kernel
from amp_guard_kernels.cpu.moments import clamp, merge_into, scale_for
from amp_guard_kernels.cpu.passes import STEP_BYTES, extremes_and_signs, sums
from amp_guard_kernels.cpu.primitives import (
    BLOCK_BYTES,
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
from amp_guard_kernels.cpu.reading import DECODED, cell, claim, decode, fetch, size_of
from amp_guard_kernels.rows import Rows
from amp_guard_kernels.table import CURRENT, FORMAT, PIECES_END

# Tensors shorter than this are summed in float64, which costs less than the call around it.
_SHORTEST_FAST = 1024
_LARGEST_FAST = 2.0**110  # below this, a block's magnitudes add up within float32


@helper
def _summarise_fast(part: Any, address: int, count: int, code: int) -> bool:
    """Summarise a block in float32 lanes, unless it holds a huge or non-finite value.

    On entry, `part` holds the previous block, whose mean is the guess at this one's.
    """
    length = count * size_of(code)
    high, low, zeros, positives = extremes_and_signs(address, length, code)
    largest = larger_peak(high, low)
    if not largest < _LARGEST_FAST:
        return False
    mean, abs_mean, spread = high, largest, 0.0
    if high > low:
        scale = scale_for(largest, 126)
        mean, spread, tries = part[r.MEAN], part[r.SPREAD], 3
        while tries:
            # Data around zero is left alone, since subtracting would only round it.
            centre = pick(abs(mean) > spread, clamp(mean, low, high), 0.0)
            centre = np.float64(np.float32(centre * scale))
            total, squares, magnitudes = sums(address, length, code, scale, centre)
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
        block = BLOCK_BYTES // size
        part[r.MEAN] = part[r.SPREAD] = 0.0
        while start < stop:
            count = pick(stop - start < block, stop - start, block)
            address = fetch(table, CURRENT, tensor, start, count, raw)
            start += count
            whole = (count * size & -STEP_BYTES) // size
            if fast and whole and _summarise_fast(part, address, whole, code):
                merge_into(row, part)
                address, count = address + whole * size, count - whole
            while count:
                step = pick(count < DECODED, count, DECODED)
                _summarise(part, doubles_at(decode(address, step, code, wide)), step)
                if (code == formats.INT64) | (code == formats.UINT64):
                    _add_rests(part, words_at(address), step, code == formats.UINT64)
                merge_into(row, part)
                address, count = address + step * size, count - step


@kernel
def merge_pieces(table_address: int, pieces: Rows, rows: Rows) -> None:
    table = words_at(table_address)
    tensor = piece = 0
    while piece < len(pieces):
        tensor += cell(table, PIECES_END, tensor) == piece
        row = row_of(rows, tensor)
        merge_into(row, row_of(pieces, piece))
        piece += 1
