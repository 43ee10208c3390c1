"""What a floating-point format does to values, worked out from their exponent histogram."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from amp_guard.float32.widening import NARROW
from amp_guard.measure import MAX_EXPONENT, MIN_EXPONENT
from amp_guard.vocabulary.names import dtype_name

Histogram = NDArray[np.float64]
EXPONENTS = np.arange(MIN_EXPONENT, MAX_EXPONENT + 1)
# A value below this is an attention mask, which is just as good when it rounds to -inf.
MASK = -1e8


class Format:
    def __init__(self, dtype: torch.dtype) -> None:
        info = torch.finfo(dtype)
        self.name, self.max, self.eps = dtype_name(dtype), info.max, info.eps
        self.smallest_normal = info.smallest_normal
        self.smallest = info.smallest_normal * info.eps
        """The smallest subnormal, which is also the gap between subnormals."""

    def shares(self, histogram: Histogram) -> tuple[float, float]:
        """The shares of the non-zero values that round to zero, and that become subnormal."""
        total = histogram.sum() or 1.0
        flushed = histogram[math.log2(self.smallest / 2) > EXPONENTS].sum()
        small = histogram[math.log2(self.smallest_normal) > EXPONENTS].sum()
        return float(flushed / total), float((small - flushed) / total)

    def underflow_error(self, histogram: Histogram, scale: float) -> float:
        """The relative error, in the 2-norm, that underflow adds to the values times `scale`."""
        squares = (1.5 * scale * np.exp2(EXPONENTS.astype(np.float64))) ** 2
        # Rounding to a grid adds a twelfth of the squared gap, unless it takes the whole value.
        lost = np.minimum(squares, self.smallest**2 / 12)
        energy = float(histogram @ squares)
        return math.sqrt(float(histogram @ lost) / energy) if energy else 0.0


FORMATS = {
    dtype_name(dtype): Format(dtype) for dtype in (*NARROW, torch.float8_e4m3fn, torch.float8_e5m2)
}
