"""One tensor in two runs, and the rules that say whether the runs part there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from amp_guard.evidence.compare.reading import Entry

RTOL, ATOL = 0.05, 0.01

_FLOAT16_OVERFLOW = 65520.0  # anything less rounds to 65504
_LARGEST = {"fp16": 65504.0, "bf16": 3.389531e38, "fp32": 3.402823e38}


@dataclass(frozen=True, slots=True)
class Row:
    worker: str
    """The log file's name."""
    op: str
    name: str
    numel: int
    reference: Entry | None
    """The float32 run's line; None if only the other run has one."""
    low: Entry | None
    """The low-precision run's line."""
    reasons: tuple[str, ...]
    """How the runs part here; empty if they agree."""

    @property
    def abnormal(self) -> bool:
        return bool(self.reasons)

    @property
    def place(self) -> str:
        return f"{self.op} in {self.name}" if self.name else self.op

    def ratio(self, statistic: str) -> float | None:
        """Low precision over float32, for `max`, `min` or `mean`; 1 where float32's is 0."""
        if self.reference is None or self.low is None:
            return None
        divisor = getattr(self.reference, statistic)
        return getattr(self.low, statistic) / divisor if divisor else 1.0


def differences(reference: Entry | None, low: Entry, loss_scale: float) -> Iterator[str]:
    """Yield each way in which the low-precision run parts from the float32 one."""
    # The same infinities in both runs are a mask.
    if low.num_nan or low.num_inf != (reference.num_inf if reference else 0):
        shared = reference is not None and (reference.num_nan or reference.num_inf)
        other = f" (float32: {_non_finite(reference)})" if reference and shared else ""
        yield _non_finite(low) + other
    elif reference is None:
        return
    elif reference.num_nan:
        yield f"{_non_finite(reference)} in float32 only"
    # Not every piece of a derivative is scaled, and no gradient is after unscaling.
    elif not any(_agree(reference, low, scale) for scale in (1.0, loss_scale)):
        yield f"range {low.min:g} .. {low.max:g} (float32: {reference.min:g} .. {reference.max:g})"
    if reference is None or low.dtype != "fp16":
        return
    scale = loss_scale if low.op.endswith("_grad") or "GRAD" in low.name else 1.0
    if low.num_inf > reference.num_inf and _peak(reference) * scale >= _FLOAT16_OVERFLOW:
        times = f" x {scale:g}" if scale != 1 else ""
        yield f"{_peak(reference):g}{times} does not fit float16"
    lost, had = low.num_zero - reference.num_zero, reference.numel - reference.num_zero
    if 2 * lost > had:
        yield f"{lost:,} of {had:,} non-zero values became 0"


def _non_finite(entry: Entry) -> str:
    counts = {"NaN": entry.num_nan, "inf": entry.num_inf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "finite"


def _is_limit(value: float, dtype: str) -> bool:
    """Masks are also made of `finfo(dtype).min`, which differs between the runs by design."""
    return math.isinf(value) or abs(value) == _LARGEST.get(dtype)


def _peak(entry: Entry) -> float:
    ends = (abs(end) for end in (entry.max, entry.min) if not _is_limit(end, entry.dtype))
    return max(ends, default=0.0)


def _agree(reference: Entry, low: Entry, scale: float) -> bool:
    # Rounding errors follow a tensor's largest magnitude, also at an end that lies near zero.
    tolerance = ATOL + RTOL * _peak(reference) * scale
    for expected, actual in (reference.max, low.max), (reference.min, low.min):
        masks = _is_limit(expected, reference.dtype) and _is_limit(actual, low.dtype)
        if not (expected * actual > 0 if masks else abs(actual - expected * scale) <= tolerance):
            return False
    return True
