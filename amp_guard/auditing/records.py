"""What an audit found, as plain data. None means "not measured"."""

from __future__ import annotations

from dataclasses import dataclass, field

UNBOUNDED_SCALE = 2.0**60
"""Where the range of loss scales is cut off."""


@dataclass(frozen=True)
class Fit:
    """How some values would sit in one format, with no scaling."""

    headroom: float | None
    """The format's largest value over their peak; below 1 they overflow. None if all are zero."""
    flushed: float
    """The share of the non-zero values that would round to zero."""
    subnormal: float
    """The share of the non-zero values that would be subnormal, and so lose digits."""


@dataclass(frozen=True)
class Spread:
    """The magnitudes of some float32 values. Attention masks are left out."""

    peak: float
    zeros: int
    first_exponent: int
    counts: list[int]
    """`counts[i]` values have `floor(log2|x|) == first_exponent + i`."""
    fits: dict[str, Fit]
    """For `float16`, `bfloat16`, `float8_e4m3fn` and `float8_e5m2`."""


@dataclass(frozen=True)
class ModuleAudit:
    """One module, over all its calls and batches. Errors are relative to float32, in the 2-norm."""

    name: str
    type: str
    weights: int
    """Its own, not those of its children."""
    activations: Spread | None
    gradients: Spread | None
    """The gradients of its outputs."""
    weight_gradients: Spread | None
    peak: float | None
    """If it is `narrow`, the largest narrow value that it makes; if not, its largest output."""
    headroom: float | None
    """The audited dtype's largest value over `peak`."""
    error: float | None
    """Of its outputs, with nothing kept in float32; inf if they are no longer finite."""
    fixed_error: float | None
    """The same, with the recommended fix."""
    gradient_error: float | None
    """Of its weights' gradients, with the recommended fix and loss scale."""
    lost_updates: float | None
    """The share of its weights that the optimizer's next step would move in float32, but not if
    they were stored in the audited dtype."""
    kept: bool
    """It is in `keep_float32`, or runs only inside modules that are."""
    narrow: bool
    """With the fix, its own code still computes in a narrow dtype. If not, it computes in float32
    or only hands on what its children made."""


@dataclass(frozen=True)
class Finding:
    """One thing that goes wrong."""

    kind: str
    """`overflow`, `headroom`, `non_finite`, `error_jump`, `loss_error`, `exception`,
    `gradient_overflow`, `gradient_underflow`, `lost_updates` or `float32`; and for one op,
    `collapsed_positions`, `stalled_sum`, `cancellation`, `float8_saturation` or
    `hidden_overflow`."""
    module: str | None
    """None for code outside the model's modules, and where no one module is to blame."""
    message: str
    op: str | None = None
    """With `file` and `line`, what adds the error, where that is known."""
    file: str | None = None
    line: int | None = None
    advice: tuple[str, ...] = ()
    """Its own fix, where it has one. An item that starts with two spaces is code."""


@dataclass(frozen=True, repr=False)
class AuditRecord:
    model: str
    dtype: str
    device: str
    batches: int
    margin: float

    keep_float32: list[str]
    """Names for `amp_guard.keep_float32`. Empty if none is needed, or if no set cures the model."""
    verified: bool
    """A run with `keep_float32` and `loss_scale` agreed with float32. False: no set cures it."""
    kept_share: float
    """The share of the model's weights that are inside `keep_float32`."""
    loss_scale: float
    loss_scale_range: tuple[float, float] | None
    """Below it gradients lose digits to underflow, and above it they overflow."""

    float32_loss: float
    """Like the next two, a mean over the batches."""
    autocast_loss: float | None
    fixed_loss: float | None
    gradient_error: float | None
    """Of all the weights' gradients together, with the fix and the loss scale."""
    first_jump: str | None
    """The module where the error against float32 first jumps, with nothing kept."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    modules: dict[str, ModuleAudit] = field(default_factory=dict)
    """By name, in the order in which they finish."""
    runs: int = 0
    """How many passes over the batches were made under autocast."""
