"""What the page says about each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from amp_guard.evidence.dump import Dump, why_missing
from amp_guard.evidence.page.axes import LIMITS
from amp_guard.evidence.page.bad_map import BadMap, bad_map
from amp_guard.evidence.page.histogram import Histogram, histogram
from amp_guard.measure import scan_stats
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.records import TensorInfo

MOST_CARDS = 16


@dataclass(frozen=True)
class Card:
    info: TensorInfo
    histogram: Histogram | None = None
    bad_map: BadMap | None = None
    missing: str | None = None
    """Why there are no charts of a tensor that would have them."""


def cards(dump: Dump, infos: Sequence[TensorInfo]) -> list[Card]:
    return [_card(dump, info) for info in infos[:MOST_CARDS] if info.dtype]


def other_tensors(dump: Dump) -> list[TensorInfo]:
    """Return the saved tensors that the incident does not describe, which are the batch."""
    incident = dump.incident
    described = {info.name for info in [*incident.inputs, *incident.outputs, *incident.harmed]}
    others = [(name, t) for name, t in dump.tensors.items() if name not in described][:MOST_CARDS]
    return [
        TensorInfo(name, dtype_name(t.dtype), shape=tuple(t.shape), stats=scan_stats([t]).stats(0))
        for name, t in others
    ]


def _card(dump: Dump, info: TensorInfo) -> Card:
    if info.shape == () or info.dtype not in LIMITS:
        return Card(info)
    if (tensor := dump.tensors.get(info.name)) is None:
        return Card(info, missing=why_missing(dump, info.name))
    if (limits := LIMITS.get(dtype_name(tensor.dtype))) is None or tensor.numel() < 2:
        return Card(info)
    incident, stats = dump.incident, scan_stats([tensor]).stats(0)
    true_peak = None
    if info in incident.outputs and not stats.finite:
        true_peak = incident.true_peak
    elif info in incident.inputs and incident.op in ("_to_copy", "to", "copy_"):
        # A cast's input is of interest against the limit of what it was cast to.
        limits = next((LIMITS[o.dtype] for o in incident.outputs if o.dtype in LIMITS), limits)
    if stats.max is None and true_peak is None:
        return Card(info)  # no value is finite, and the counts say all that a chart would
    chart = histogram(tensor, stats, limits, true_peak)
    return Card(info, chart, None if stats.finite else bad_map(tensor))
