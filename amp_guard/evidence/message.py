"""An Incident as text. A line is printed only where it was measured."""

import itertools
import math
import os
import shlex
import textwrap

from amp_guard.evidence import places
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.names import short_dtype
from amp_guard.vocabulary.numbers import figure, listed
from amp_guard.vocabulary.records import Hop, Incident, Sample, TensorInfo

_WIDTH = 100
_LABEL = 9
_PROSE_WIDTH = _WIDTH - _LABEL - 2
_MOST_OPERANDS = 8
_MOST_HARMED = 3
MOST_SAMPLES, _MOST_FIELDS, _LONGEST_FIELD = 5, 6, 160
_TITLES = {
    "divide_by_zero": "division by zero",
    "invalid": "invalid operation",
    "bad_input": "non-finite input",
    "bad_state": "non-finite state",
    "scale_collapse": "loss scale collapse",
}
_SPIKES = {
    "bad_input": "harmful batch",
    "bad_state": "corrupted state",
    "learning_rate": "harmful learning rate",
    "precision": "loss of precision",
    "attention_logits": "growing attention logits",
}


def headline(incident: Incident) -> str:
    if incident.cause == "device_lost":
        title = "CUDA device lost"
    elif incident.harm == "spike":
        title = _SPIKES.get(incident.cause, "loss spike")
    elif incident.cause == "overflow":
        bad = (info.dtype for info in incident.outputs if info.stats and not info.stats.finite)
        title = f"{next(bad, None) or ''} overflow".strip()
    elif incident.cause == "watchpoint":
        title = f"watchpoint on {listed(incident.harmed_names, 1)}"
    else:
        title = _TITLES.get(incident.cause, f"non-finite {incident.harm}")
    where = f" in {incident.module}" if incident.module else ""
    where += f" during {stage}" if (stage := places.stage(incident)) else ""
    phase = "" if incident.phase == "unknown" else f"{incident.phase}, "
    return f"{title}{where} at step {incident.step:,} ({phase}rank {incident.rank})"


def render_message(incident: Incident) -> str:
    facts = {
        "cause": _wrapped(incident.explanation),
        "batch": [] if incident.samples else _wrapped([places.batch(incident)]),
        "sample" if len(incident.samples) == 1 else "samples": _samples(incident),
        "onset": _wrapped(places.onset(incident)),
        "trend": _wrapped(_trend(incident)),
        "spread": _wrapped(_spread(incident)),
        "harmed": _harmed(incident),
        "state": _wrapped(["; ".join(incident.state)]),
        "note": _wrapped(incident.notes),
    }
    next_steps = {"help": _wrapped(incident.advice)}
    if incident.dump:
        next_steps["report"] = [f"amp-guard report {shlex.quote(_shorter(incident.dump))}"]
    if reason := incident.why_no_command:
        next_steps["again"] = _wrapped([f"this step cannot be run again, because {reason}"])
    elif incident.command:
        next_steps["again"] = [incident.command]
    operands = [*incident.inputs[:_MOST_OPERANDS], *incident.outputs[:_MOST_OPERANDS]]
    blocks = [_source(incident), _table(operands), _labelled(facts), _labelled(next_steps)]
    body = ["\n".join(f"  {line}".rstrip() for line in block) for block in blocks if block]
    return hide_credentials("\n\n".join([incident.headline or headline(incident), *body]))


def _source(incident: Incident) -> list[str]:
    frame = incident.frame
    if frame is None:
        return [incident.event] if incident.event else []
    file = frame.file.rpartition(f"site-packages{os.sep}")[2]
    lines = [f"{_shorter(file)}:{frame.line} in {frame.function}"]
    if frame.source is None:
        return [*lines, incident.event] if incident.event else lines
    text = frame.source.lstrip()
    gutter = " " * len(str(frame.line))
    lines.append(f"{frame.line} |  {text}")
    carets = ""
    if frame.start is not None and frame.end is not None:
        start = max(frame.start - (len(frame.source) - len(text)), 0)
        carets = " " * start + "^" * max(frame.end - frame.start, 1) + " "
    if len(carets) + len(incident.event) > _WIDTH:
        return [*lines, f"{gutter} |  {carets}", f"{gutter} |  {incident.event}"]
    return [*lines, f"{gutter} |  {carets}{incident.event}"] if carets or incident.event else lines


def _table(tensors: list[TensorInfo]) -> list[str]:
    rows = [(info.name, _kind(info), _values(info)) for info in tensors]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return [f"{name:{widths[0]}}  {kind:{widths[1]}}  {values}" for name, kind, values in rows]


def _kind(info: TensorInfo) -> str:
    if info.dtype is None:
        return "None"
    layout = "" if info.layout == "strided" else f" {info.layout}"
    return f"{short_dtype(info.dtype)}[{', '.join(map(str, info.shape))}]{layout} {info.device}"


def _values(info: TensorInfo) -> str:
    parts = []
    if (stats := info.stats) is not None:
        if stats.min is not None and stats.max is not None:
            parts.append(f"{figure(stats.min)} .. {figure(stats.max)}")
        if not stats.finite:
            counts = {"+inf": stats.num_pos_inf, "-inf": stats.num_neg_inf, "NaN": stats.num_nan}
            bad = ", ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
            parts.append(f"{bad} of {stats.numel:,}")
        if stats.numel == 0:
            parts.append("empty")
    if info.note:
        parts.append(f"({info.note})")
    return "   ".join(parts)


def _samples(incident: Incident) -> list[str]:
    lines = [sample_line(incident, sample) for sample in incident.samples[:MOST_SAMPLES]]
    if (more := len(incident.samples) - MOST_SAMPLES) > 0:
        lines.append(f"and {more:,} more")
    return lines


def sample_line(incident: Incident, sample: Sample) -> str:
    facts = [] if sample.index is None else [f"dataset index {sample.index}"]
    if sample.source is not None:
        facts[0] += f" (index {sample.source_index} of the underlying loader.{sample.source})"
    for text in places.fields(sample)[:_MOST_FIELDS]:
        half = _LONGEST_FIELD // 2
        facts.append(text if len(text) <= _LONGEST_FIELD else f"{text[:half]}...{text[-half:]}")
    place = places.row(incident, sample)
    number = "" if "micro-batch" in place else f" (micro-batch {sample.micro_batch})"
    return f"{place}: {', '.join(facts)}".removesuffix(": ") + number * bool(sample.micro_batch)


def _trend(incident: Incident) -> list[str]:
    titles = {"module_peak": "peak here", "loss_scale": "loss scale", "grad_norm": "gradient norm"}
    # With no tensor to show, the history is all the evidence there is.
    in_full = incident.cause == "device_lost"
    if in_full:
        titles = {"loss": "loss", **titles}
    lines = []
    for field, title in titles.items():
        points = [(getattr(record, field), record.step) for record in incident.history]
        known = [(value, step) for value, step in points if value and math.isfinite(value)]
        if len(known) < 2:
            continue
        (first, first_step), (last, last_step) = known[0], known[-1]
        change = first / last if field == "loss_scale" else last / first
        is_wanted = field == "module_peak" and incident.cause == "overflow"
        if is_wanted or change >= 4 or (in_full and first != last):
            lines.append(
                f"{title} was {figure(first)} at step {first_step:,} "
                f"and {figure(last)} at step {last_step:,}"
            )
    return lines


def _spread(incident: Incident) -> list[str]:
    """Return the birth's value, the hops at which it changed, and the harm."""
    if len(incident.spread) < 2:
        return []
    parts = [incident.spread[0].value]
    turns = [
        (before, hop)
        for before, hop in itertools.pairwise(incident.spread)
        if (before.value, before.phase) != (hop.value, hop.phase)
    ]
    for before, hop in turns[:3] or [(incident.spread[0], incident.spread[1])]:
        parts.append(_hop(hop))
        parts += [hop.value] if hop.value != before.value else []
    end = listed(incident.harmed_names, 1) or incident.harm
    return [f"{' > '.join([*parts, end])} ({incident.hops:,} ops in all)"]


def _hop(hop: Hop) -> str:
    name = hop.op + (" backward" if hop.phase == "backward" else "")
    return name + (f" ({os.path.basename(hop.file)}:{hop.line})" if hop.file else "")


def _harmed(incident: Incident) -> list[str]:
    shown = incident.harmed[:_MOST_HARMED]
    rest = [name for name in incident.harmed_names if name not in {info.name for info in shown}]
    lines = _table(shown)
    if rest:
        lines.append(f"and {listed(rest)}" if shown else listed(rest))
    return lines


def _wrapped(items: list[str]) -> list[str]:
    """Return the items as lines. One that starts with two spaces is code, and is not wrapped."""
    wrapper = textwrap.TextWrapper(_PROSE_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = []
    for item in items:
        lines += [item] if item.startswith("  ") else wrapper.wrap(item)
    return lines


def _labelled(sections: dict[str, list[str]]) -> list[str]:
    return [
        f"{'' if number else label:{_LABEL}}{line}"
        for label, lines in sections.items()
        for number, line in enumerate(lines)
    ]


def _shorter(path: str) -> str:
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path
