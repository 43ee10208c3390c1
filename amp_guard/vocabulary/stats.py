"""The statistics of one tensor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorStats:
    """Counts over all of a tensor's elements, and statistics over its finite ones.

    `max`, `min`, `mean`, `abs_mean`, `std` and `norm` are `None` where no value is finite. `std`
    divides by n - 1, and is 0 for one value. A sparse tensor's implicit zeros count, and a complex
    element counts as its magnitude. An integer extreme that a float cannot hold is an `int`.
    """

    numel: int
    num_nan: int
    num_inf: int
    num_pos_inf: int
    num_neg_inf: int
    num_zero: int
    num_negative: int
    num_positive: int
    max: float | None
    min: float | None
    mean: float | None
    abs_mean: float | None
    std: float | None
    norm: float | None

    @property
    def finite(self) -> bool:
        """Whether there is no NaN and no infinity."""
        return not (self.num_nan or self.num_inf)

    @property
    def peak(self) -> float | None:
        """The largest finite magnitude."""
        if self.max is None or self.min is None:
            return None
        return max(abs(self.max), abs(self.min))

    def __str__(self) -> str:
        fields = [f"n={self.numel:,}"]
        if self.max is not None:
            fields += [
                f"{name}={getattr(self, name):.6g}"
                for name in ("min", "max", "mean", "std", "norm")
            ]
        counts = {
            "zero": self.num_zero,
            "nan": self.num_nan,
            "+inf": self.num_pos_inf,
            "-inf": self.num_neg_inf,
        }
        fields += [f"{name}={count:,}" for name, count in counts.items() if count]
        return " ".join(fields)
