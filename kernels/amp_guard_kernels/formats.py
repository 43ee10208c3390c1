"""The element types that the kernels read. The codes are repeated in `cuda/scan.cu`."""

import torch

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(4)
# The one-byte formats are adjacent, because the CPU decodes them all through one table.
E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E8M0, BOOL, INT8, UINT8 = range(4, 12)
INT16, UINT16, INT32, UINT32, INT64, UINT64 = range(12, 18)
COMPLEX32, COMPLEX64, COMPLEX128 = range(18, 21)

CODES = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e4m3fnuz: E4M3_FNUZ,
    torch.float8_e5m2fnuz: E5M2_FNUZ,
    torch.float8_e8m0fnu: E8M0,
    torch.bool: BOOL,
    torch.int8: INT8,
    torch.uint8: UINT8,
    torch.int16: INT16,
    torch.uint16: UINT16,
    torch.int32: INT32,
    torch.uint32: UINT32,
    torch.int64: INT64,
    torch.uint64: UINT64,
    torch.complex32: COMPLEX32,
    torch.complex64: COMPLEX64,
    torch.complex128: COMPLEX128,
}
DTYPES = tuple(sorted(CODES, key=CODES.__getitem__))
INTEGERS = frozenset(range(BOOL, UINT64 + 1))

# The types that can hold a value that is not finite.
FLOAT_CODES = {d: code for d, code in CODES.items() if d.is_floating_point or d.is_complex}
