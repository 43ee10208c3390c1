"""Reads a block of any tensor in a table: as it is stored, or as float64."""

import math
import sys
from typing import Any

import torch
from llvmlite import ir
from numba import types

from amp_guard_kernels import formats as f
from amp_guard_kernels.cpu.compiling import helper, intrinsic
from amp_guard_kernels.cpu.primitives import (
    BLOCK_BYTES,
    constant_table,
    doubles_at,
    fetch_and_increment,
    larger_peak,
    pick,
)
from amp_guard_kernels.cpu.vectors import F64, I8, I64, Emitter, Value, like
from amp_guard_kernels.table import (
    ADDRESS,
    COUNT,
    CURRENT,
    FORMAT,
    HEADER,
    LAYOUT,
    NUMEL,
    PIECE_ALIGNMENT,
    PIECES_END,
)

# How many elements may be decoded at once: the widest, complex128, then fills a block.
DECODED = BLOCK_BYTES // 16

_SIZES = bytes(dtype.itemsize for dtype in f.DTYPES)
_LARGEST = sys.float_info.max
_LANES = 8


@intrinsic
def size_of(typing: Any, code: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        sizes = constant_table(context, b, "sizes", _SIZES)
        return b.zext(Emitter(context, b).load(b.add(sizes, args[0]), I8), I64)

    return types.int64(types.int64), emit


@intrinsic
def cell(typing: Any, table: Any, column: Any, tensor: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        words, column, tensor = args
        count = b.load(b.gep(words, [I64(COUNT)]))
        return b.load(b.gep(words, [b.add(b.mul(column, count), b.add(tensor, I64(HEADER)))]))

    return types.int64(types.CPointer(types.int64), types.int64, types.int64), emit


@helper
def claim(table: Any, tensor: int) -> tuple[int, int, int, int]:
    """The next piece that no thread has taken: its tensor, number, start and stop; or -1s."""
    piece = fetch_and_increment(table)
    while cell(table, PIECES_END, tensor) <= piece:
        tensor += 1
        if tensor == table[COUNT]:
            return -1, -1, -1, -1
    first = cell(table, PIECES_END, tensor - 1) if tensor else 0
    numel = cell(table, NUMEL, tensor)
    pieces = cell(table, PIECES_END, tensor) - first
    size = ((numel + pieces - 1) // pieces + PIECE_ALIGNMENT - 1) & -PIECE_ALIGNMENT
    start = (piece - first) * size
    return tensor, piece, start, pick(start + size < numel, start + size, numel)


@intrinsic
def _copy(typing: Any, source: Any, stride: Any, count: Any, size: Any, target: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        source, stride, count, size, target = args
        e = Emitter(context, b)
        for width in e.cases(size, (1, 2, 4, 8, 16)):

            def step(index: Value, width: int = width) -> tuple[()]:
                element = e.load(b.add(source, b.mul(index, stride)), ir.IntType(8 * width))
                e.store(element, b.add(target, b.mul(index, I64(width))))
                return ()

            e.loop(I64(0), count, 1, (), step)

    return types.void(*[types.int64] * 5), emit


@helper
def fetch(table: Any, side: int, tensor: int, start: int, count: int, buffer: int) -> int:
    """The address of `count` adjacent elements: in the tensor, or gathered into `buffer`."""
    base = cell(table, side + ADDRESS, tensor)
    size = size_of(cell(table, side + FORMAT, tensor))
    layout = cell(table, side + LAYOUT, tensor)
    if layout == 0:
        return base + start * size
    length, stride = table[layout + 1], table[layout + 2]
    line, column = divmod(start, length)
    done = 0
    while done < count:
        offset, rest = column * stride, line
        dim, last = layout + 3, layout + 2 * table[layout] - 1
        while dim < last:
            rest, position = divmod(rest, table[dim])
            offset += position * table[dim + 1]
            dim += 2
        offset += rest * table[last + 1]
        run = pick(length - column < count - done, length - column, count - done)
        if run == count and stride == 1:
            return base + offset * size
        _copy(base + offset * size, stride * size, run, size, buffer + done * size)
        done, line, column = done + run, line + 1, 0
    return buffer


@helper
def span_of(table: Any, tensor: int, left: int) -> int:
    """How many of the `left` elements `fetch` can give at once: all if dense, else a block."""
    block = BLOCK_BYTES // size_of(cell(table, CURRENT + FORMAT, tensor))
    return pick((cell(table, CURRENT + LAYOUT, tensor) == 0) | (left < block), left, block)


def _byte_values() -> bytes:
    """The float64 value of each of the 256 patterns of each one-byte format."""
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    views = [patterns.view(dtype) for dtype in f.DTYPES[f.E4M3 : f.UINT8 + 1]]
    views[f.BOOL - f.E4M3] = patterns != 0
    return torch.cat([view.double() for view in views]).numpy().tobytes()


_BYTE_VALUES = _byte_values()


@intrinsic
def _convert(typing: Any, source: Any, count: Any, code: Any, target: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        source, count, code, target = args
        e = Emitter(context, b)

        def convert(start: Value, stop: Value, lanes: int, case: int) -> None:
            dtype = f.DTYPES[case]

            def step(index: Value) -> tuple[()]:
                kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes)
                bits = e.load(b.add(source, b.mul(index, I64(dtype.itemsize))), kind)
                if dtype.itemsize == 1:
                    entry = b.zext(b.bitcast(bits, I8), I64)
                    entry = b.add(entry, b.mul(b.sub(code, I64(f.E4M3)), I64(256)))
                    values = constant_table(context, b, "byte_values", _BYTE_VALUES)
                    value = e.load(b.add(values, b.mul(entry, I64(8))), F64)
                elif case == f.FLOAT64:
                    value = bits
                elif dtype.is_floating_point:
                    value = b.fpext(e.widen(bits, case), like(bits, F64))
                else:
                    value = (b.sitofp if dtype.is_signed else b.uitofp)(bits, like(bits, F64))
                e.store(value, b.add(target, b.mul(index, I64(8))))
                return ()

            e.loop(start, stop, lanes, (), step)

        one_byte = b.icmp_unsigned("<=", b.sub(code, I64(f.E4M3)), I64(f.UINT8 - f.E4M3))
        cases = (*range(f.E4M3 + 1), *range(f.INT16, f.UINT64 + 1))
        for case in e.cases(b.select(one_byte, I64(f.E4M3), code), cases):
            whole = I64(0)
            if case < f.FLOAT64:
                whole = b.and_(count, I64(-_LANES))
                convert(I64(0), whole, _LANES, case)
            convert(whole, count, 1, case)

    return types.void(*[types.int64] * 4), emit


@helper
def decode(address: int, count: int, code: int, buffer: int) -> int:
    """The address of up to `DECODED` elements as float64: where they are, or in `buffer`."""
    if code == f.FLOAT64:
        return address
    is_complex = code >= f.COMPLEX32
    part = pick(code == f.COMPLEX32, f.FLOAT16, code - f.COMPLEX64 + f.FLOAT32)
    _convert(address, count << is_complex, pick(is_complex, part, code), buffer)
    values = doubles_at(buffer)
    index = 0
    while is_complex and index < count:
        real, imaginary = values[2 * index], values[2 * index + 1]
        magnitude = larger_peak(real, imaginary)
        if magnitude <= _LARGEST:
            magnitude = math.hypot(real, imaginary)
            magnitude = pick(magnitude < _LARGEST, magnitude, _LARGEST)
        values[index] = magnitude
        index += 1
    return buffer


@helper
def read(table: Any, side: int, tensor: int, start: int, count: int, raw: int, wide: int) -> Any:
    """A pointer to `count` elements as float64. `raw` and `wide` are scratch blocks."""
    address = fetch(table, side, tensor, start, count, raw)
    return doubles_at(decode(address, count, cell(table, side + FORMAT, tensor), wide))
