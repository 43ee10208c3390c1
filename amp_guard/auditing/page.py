"""An audit as an offline page, and as a notebook's cell."""

import math
from dataclasses import dataclass

from amp_guard.auditing import text
from amp_guard.auditing.formats import FORMATS, Format
from amp_guard.auditing.records import AuditRecord, Fit, Spread
from amp_guard.evidence.page import render_template

HEIGHT = 20
_USUAL = (-30, 20)  # float16's range, and a little more
_LOWEST = -60


def render(audit: AuditRecord) -> str:
    modules = list(audit.modules.values())
    gradients = [s for m in modules if (s := m.gradients or m.weight_gradients)]
    activations = [m.activations for m in modules if m.activations]
    peaks = [m.peak or 0.0 for m in modules] + [s.peak * audit.loss_scale for s in gradients]
    axis = Axis.over(peaks)
    return render_template(
        "audit.html.j2",
        audit=audit,
        words=text,
        axis=axis,
        height=HEIGHT,
        zones=axis.zones(FORMATS[audit.dtype]),
        notable=text.notable(audit, text.ROWS),
        modules=modules,
        any_spared=any(text.spared(audit, module) for module in modules),
        formats=[
            (format, _overall(activations, name), _overall(gradients, name))
            for name, format in FORMATS.items()
        ],
    )


def render_cell(audit: AuditRecord) -> str:
    shown = text.notable(audit, text.ROWS)
    return render_template("audit_cell.html.j2", audit=audit, words=text, shown=shown)


def _overall(spreads: list[Spread], format: str) -> Fit | None:
    """All modules together: the least headroom, and shares of all their values."""
    fits = [(sum(spread.counts), spread.fits[format]) for spread in spreads]
    if not (total := sum(count for count, _ in fits)):
        return None
    return Fit(
        min((fit.headroom for _, fit in fits if fit.headroom), default=None),
        sum(count * fit.flushed for count, fit in fits) / total,
        sum(count * fit.subnormal for count, fit in fits) / total,
    )


@dataclass(frozen=True)
class Axis:
    """The logarithmic axis of the plot of magnitudes. Positions are percentages of its width."""

    low: int
    high: int

    @classmethod
    def over(cls, peaks: list[float]) -> "Axis":
        powers = [math.log2(peak) for peak in peaks if 0 < peak < math.inf]
        low = min(_USUAL[0], max(_LOWEST, math.floor(min(powers, default=0)) - 6))
        return cls(low, max(_USUAL[1], math.ceil(max(powers, default=0)) + 2))

    def at(self, value: float) -> float:
        return self._at_power(math.log2(value))

    def _at_power(self, power: float) -> float:
        return round(100 * min(max((power - self.low) / (self.high - self.low), 0), 1), 1)

    def ticks(self) -> list[tuple[float, int]]:
        """Where some powers of ten are."""
        first, last = (round(power * math.log10(2)) for power in (self.low + 3, self.high - 3))
        step = 3 * math.ceil((last - first) / 18)
        return [(self.at(10.0**ten), ten) for ten in range(first, last + 1) if ten % step == 0]

    def zones(self, format: Format) -> list[tuple[str, float, float]]:
        """The name, start and width of each stretch where `format` does harm."""
        flush, normal = self.at(format.smallest / 2), self.at(format.smallest_normal)
        limit = self.at(format.max)
        zones = [("zero", 0.0, flush), ("subnormal", flush, normal), ("overflow", limit, 100.0)]
        return [(name, start, round(end - start, 1)) for name, start, end in zones if end > start]

    def outline(self, spread: Spread, scale: float = 1.0) -> str:
        """An SVG path of the histogram. Heights are square roots, so that the tails show."""
        if not spread.counts:
            return ""
        power, most = spread.first_exponent + math.log2(scale), max(spread.counts)
        steps = [f"M{self._at_power(power):g} {HEIGHT}"]
        for index, count in enumerate(spread.counts, 1):
            height = round(1.5 + (HEIGHT - 5) * math.sqrt(count / most), 1) if count else 0
            steps.append(f"V{HEIGHT - height:g}H{self._at_power(power + index):g}")
        return "".join(steps) + f"V{HEIGHT}Z"
