"""Why an op made a non-finite value from finite ones. Each rule says only what it measured."""

import math
import re
from dataclasses import dataclass, field
from functools import partial

import torch

from amp_guard.diagnose.diagnosis import Cause
from amp_guard.diagnose.redo import Redone, redo
from amp_guard.hooks import call_sites
from amp_guard.hooks.call_sites import Site
from amp_guard.replay.history import Writer
from amp_guard.trace.events import Birth, Operand, OpEvent, Rounded
from amp_guard.trace.ops import Role
from amp_guard.vocabulary.names import bare_op, dtype_name
from amp_guard.vocabulary.numbers import counted, figure
from amp_guard.vocabulary.stats import TensorStats

# For each op that divides, the position of its divisor among the inputs.
_DIVISORS = {"div": 1, "true_divide": 1, "floor_divide": 1, "remainder": 1, "fmod": 1}
_DIVISORS |= {"addcdiv": 2, "reciprocal": 0, "rsqrt": 0, "pow": 0}
_LOGS = {"log": 0, "log2": 0, "log10": 0, "xlogy": 1}
_OTHER_POLES = {"log1p", "atanh", "logit", "erfinv", "lgamma", "digamma", "linalg_slogdet"}
"""For an op whose inputs were not kept, or are complex. Redoing finds the poles of any other."""
_DOMAINS = dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1.0, 1.0))
_DOMAINS |= {"log1p": (-1.0, math.inf), "acosh": (1.0, math.inf)}
_SPREADS = ("var", "std", "var_mean", "std_mean")
_NEED_POSITIVE = {"sqrt", "rsqrt", "pow", *_LOGS}


@dataclass
class Explanation:
    """A cause, with the sentences that show it and the advice that follows from it."""

    cause: Cause
    sentences: list[str]
    advice: list[str] = field(default_factory=list)
    true_peak: float | None = None
    writer: Writer | None = None
    """Where the blame goes, in place of the op that first read the value."""
    in_model: bool = False
    """The value was in a weight or a buffer."""


@dataclass
class _Case:
    """An op that made a bad value, with the first of its outputs that is not finite."""

    event: OpEvent
    mask: Birth | None
    op: str
    output: Operand
    dtype: torch.dtype
    stats: TensorStats
    redone: Redone | None

    @property
    def epsilon(self) -> str:
        """An epsilon that this dtype can hold, and whose reciprocal it can too."""
        return "1e-4" if self.dtype == torch.float16 else "1e-6"

    def input(self, position: int | None) -> tuple[Operand, TensorStats] | None:
        if position is None or position >= len(self.event.inputs):
            return None
        operand = self.event.inputs[position]
        return None if operand.stats is None else (operand, operand.stats)


def explain(birth: Birth) -> Explanation:
    """Explain a value that the op made, by the first rule that fits."""
    event = birth.event
    if event.info.is_custom:
        return Explanation(
            Cause.UNKNOWN,
            [f"the guard cannot see inside {event.info.name}, whose kernels are not torch's own"],
            ["compare it with a plain torch version of it, in float32, on the same inputs"],
        )
    output = next(operand for operand in event.outputs if operand.bad)
    assert output.stats is not None and output.dtype is not None
    op, redone = bare_op(event.info.name), redo(event, output)
    case = _Case(event, birth.mask, op, output, output.dtype, output.stats, redone)
    why = (
        _nothing_to_average(case)
        or _overflow(case)
        or _masked(case)
        or _outside_domain(case)
        or _outside_interval(case)
        or _pole(case)
        or _no_alignment(case)
        or _by_result(case)
    )
    if event.rounded and why.cause is not Cause.OVERFLOW:
        _blame_rounding(event.rounded, case.epsilon, why)
    return why


def explain_constant(birth: Birth) -> Explanation:
    """Explain a value that the op was handed."""
    event = birth.event
    is_inf = not any(output.has_nan for output in event.outputs)
    if event.origin.phase == "optimizer":
        return Explanation(
            Cause.BAD_STATE,
            [f"a number that the optimizer gave to {event.info.name} is not finite"],
            ["look at the learning rate and its schedule, and at the other hyperparameters"],
        )
    if not event.info.fills and not (is_inf and event.info.role is Role.LIFTS):
        return _from_python(event, "inf" if is_inf else "NaN")
    if is_inf:
        return Explanation(
            Cause.INVALID,
            ["the value is deliberate, but nothing removed it before it did harm"],
            ["leave the masked positions out of every sum or mean that follows"],
        )
    return Explanation(
        Cause.INVALID,
        [f"this line writes NaN through {event.info.name}, and nothing removed it"],
        ["leave those positions out, or replace them with torch.nan_to_num before they are used"],
    )


def _from_python(event: OpEvent, value: str) -> Explanation:
    return Explanation(
        Cause.INVALID,
        [f"{event.info.name} was handed {value} as a Python number"],
        ["test that number with math.isfinite where it is computed"],
    )


def place(birth: Birth) -> str:
    """Return the op and its line, as `masked_fill (model.py:12)`."""
    return birth.event.origin.op + line_of(birth.event.origin.site)


def line_of(site: Site) -> str:
    frame = call_sites.user_frame(site)
    return f" ({frame.file.rpartition('/')[2]}:{frame.line})" if frame else ""


def _masked(case: _Case) -> Explanation | None:
    if case.event.constants and case.event.info.draws:
        return _from_python(case.event, "inf")
    if not case.stats.num_nan or not (case.mask or case.event.constants):
        return None
    if not case.mask:
        why = _from_python(case.event, "inf")
        why.sentences.append("it met a zero or another infinity, which gives NaN")
        if case.stats.num_inf:  # Only some places met a zero, as in `mask * -inf`.
            fill = "to make a mask, fill in the infinity with masked_fill or torch.where"
            why.advice.insert(0, fill)
        return why
    source, op = f"from {place(case.mask)}", case.event.origin.op
    if not any(word in op for word in ("softmax", "logsumexp", "attention")):
        return Explanation(
            Cause.INVALID,
            [f"an infinity {source} met a zero or another infinity, which gives NaN"],
            [
                "replace the infinity before this op, and mask its result again where that is "
                "needed. Dropping the NaN afterwards leaves it in the gradient:",
                "  x.masked_fill(x.isinf(), 0)",
            ],
        )
    rows = "a row is"
    masks = [o.tensor for o in case.event.inputs if o.bad]
    is_known = "softmax" not in case.op and all(m is not None and m.dim() for m in masks)
    if is_known and not any(m is not None and m.isneginf().all(-1).any() for m in masks):
        return None
    scores = case.event.inputs[0].tensor
    call = case.event.call
    if "softmax" in case.op and scores is not None and call and isinstance(call.args[1], int):
        count = int(scores.isneginf().all(call.args[1]).sum())
        if not count:
            return Explanation(
                Cause.INVALID,
                [f"an infinity {source} is positive, and softmax subtracts it from itself"],
                ["mask with -inf"],
            )
        rows = f"{counted(count, 'row')} {'is' if count == 1 else 'are'}"
    return Explanation(
        Cause.INVALID,
        [f"{rows} fully masked (all -inf, {source}), which leaves nothing to normalise"],
        ["leave at least one position of every row unmasked, or drop such samples"],
    )


def _nothing_to_average(case: _Case) -> Explanation | None:
    if not case.stats.num_nan:
        return None
    guard = "divide a sum by a count that is at least 1"
    weights = [operand.stats for operand in case.event.outputs[1:]]
    if case.op.startswith("nll_loss") and any(stats and stats.max == 0 for stats in weights):
        return Explanation(
            Cause.INVALID,
            ["every label is ignore_index, so this is a mean over nothing: 0 / 0"],
            [f'skip such batches, or use reduction="sum" and {guard}'],
        )
    first = case.input(0)
    if first and first[1].numel == 0:
        return Explanation(
            Cause.INVALID,
            [f"{first[0].name} is empty, so this is a mean over nothing: 0 / 0"],
            [f"{guard}:", "  x.sum() / max(x.numel(), 1)"],
        )
    if first and case.op in _SPREADS and first[1].numel == case.stats.numel:
        return Explanation(
            Cause.INVALID,
            ["the spread of a single value divides by n - 1, which is 0 / 0"],
            ["pass correction=0. The spread is then 0, so add 1e-8 to it before you divide by it"],
        )
    return None


def _overflow(case: _Case) -> Explanation | None:
    redone = case.redone
    if redone is None or not math.isfinite(redone.peak):
        return None
    dtype, limit = dtype_name(case.dtype), torch.finfo(case.dtype).max
    text = f"redone in {dtype_name(redone.dtype)} the peak is {figure(redone.peak)}"
    if redone.peak > limit:
        text += f"; {dtype} ends at {figure(limit)}"
    else:
        text += f", which fits: a value inside the op left the range of {dtype}"
    return Explanation(Cause.OVERFLOW, [text], true_peak=redone.peak)


def _outside_domain(case: _Case) -> Explanation | None:
    argument = case.input(_LOGS.get(case.op, 0)) if case.op in _NEED_POSITIVE else None
    if not (argument and argument[1].num_negative and case.stats.num_nan):
        return None
    operand, stats = argument
    return Explanation(
        Cause.INVALID,
        [
            f"{operand.name} has {counted(stats.num_negative, 'negative value')} (down to "
            f"{figure(stats.min or 0)}), where {case.op} has no real result"
        ],
        ["if this is F.kl_div with log-probabilities as its target, pass log_target=True"]
        if case.op == "xlogy"
        else [f"find out why it is negative; if that is expected, use x.clamp_min({case.epsilon})"],
    )


def _outside_interval(case: _Case) -> Explanation | None:
    argument = case.input(0)
    if case.op not in _DOMAINS or argument is None or not case.stats.num_nan:
        return None
    (operand, stats), (low, high) = argument, _DOMAINS[case.op]
    if stats.min is None or stats.max is None or low <= stats.min <= stats.max <= high:
        return None
    reach = f"{stats.min if stats.min < low else stats.max:.8g}"
    return Explanation(
        Cause.INVALID,
        [f"{operand.name} reaches {reach}, and {case.op} is defined from {low:g} to {high:g}"],
        _stay_inside(case, case.op),
    )


def _stay_inside(case: _Case, op: str) -> list[str]:
    if op not in _DOMAINS:
        return []
    (low, high), gap = _DOMAINS[op], _gap_at_one(case.dtype)
    upper = "" if high == math.inf else f", {high:g} - {gap:g}"
    return [f"keep the input of {op} inside its domain:", f"  x.clamp({low:g} + {gap:g}{upper})"]


def _gap_at_one(dtype: torch.dtype) -> float:
    """Return the least power of ten that this dtype can tell from 1."""
    return 10 ** math.ceil(math.log10(torch.finfo(dtype).eps))


def _pole_of_derivative(case: _Case, zeros: str) -> Explanation:
    op = bare_op(case.event.origin.op)
    if op in ("sqrt", "pow"):
        call = f"  torch.{op}(x + {case.epsilon}{', p' if op == 'pow' else ''})"
        return Explanation(
            Cause.DIVIDE_BY_ZERO,
            [f"the derivative of {op} has a pole at zero, and {zeros}"],
            [f"keep the input of {op} away from zero, inside the call:", call],
        )
    where = " at the ends of its domain" if op in _DOMAINS else ""
    if re.search("eig|svd", op):
        where = " where two eigenvalues or singular values are equal"
    text = f"the derivative of {op} divides by zero{where}: {zeros}"
    advice = f"keep the input of {op} away from that point, or detach it"
    return Explanation(Cause.DIVIDE_BY_ZERO, [text], _stay_inside(case, op) or [advice])


def _pole(case: _Case) -> Explanation | None:
    position = {**_DIVISORS, **_LOGS}.get(case.op)
    argument = case.input(position)
    origin, call = case.event.origin, case.event.call
    if case.op == "div" and call is not None and call.args[1] in (0, [0]):
        name = Cause.DIVIDE_BY_ZERO if case.stats.num_inf else Cause.INVALID
        fix = "leave this out where that number is 0; if it is a count, divide by max(count, 1)"
        return Explanation(name, ["the divisor is the number 0"], [fix])
    if argument is None or not argument[1].num_zero:
        return None
    operand, stats = argument
    if case.op == "pow" and not _has_negative_exponent(case):
        return None
    zeros = f"is zero in {stats.num_zero:,} of {counted(stats.numel, 'place')}"
    if origin.derivative and bare_op(origin.op) not in ("div", "log"):
        return _pole_of_derivative(case, f"{operand.name} {zeros}")
    role = "the divisor" if position and case.op not in _LOGS else "the argument"
    is_count = operand.dtype is not None and not operand.dtype.is_floating_point
    advice = [f"keep {role} away from zero:", f"  x.clamp_min({1 if is_count else case.epsilon})"]
    if stats.num_negative:
        advice[1] = f"  torch.where(x == 0, {1 if is_count else case.epsilon}, x)"
    if origin.derivative:
        text = f"the derivative of {origin.op} divides by zero: {operand.name} {zeros}"
        return Explanation(Cause.DIVIDE_BY_ZERO, [text], advice)
    if not case.stats.num_inf:
        return Explanation(Cause.INVALID, [f"0 / 0: {role} ({operand.name}) {zeros}"], advice)
    text = f"{case.op} has a pole at zero, and {role} ({operand.name}) {zeros}"
    return Explanation(Cause.DIVIDE_BY_ZERO, [text], advice)


def _has_negative_exponent(case: _Case) -> bool:
    exponents = case.input(1)
    if exponents:
        return exponents[1].num_negative > 0
    exponent = case.event.call.args[1] if case.event.call else -1
    return isinstance(exponent, int | float) and exponent < 0


def _no_alignment(case: _Case) -> Explanation | None:
    if "ctc_loss" not in case.op:
        return None
    return Explanation(
        Cause.DIVIDE_BY_ZERO,
        ["a target is too long for its input, so no alignment exists and the loss is -log(0)"],
        ["pass zero_infinity=True, or drop such samples"],
    )


def _nudge(values: torch.Tensor, by: float) -> None:
    """That takes an input off a pole, and mends no overflow."""
    values.add_(1 + torch.rand_like(values), alpha=by)


def _shrink(values: torch.Tensor) -> None:
    values.div_(2 * values.abs().nan_to_num(0, 0).amax().clamp_min(1) if values.numel() else 1)


def _by_result(case: _Case) -> Explanation:
    """Judge by the kind of value that came out, with nothing else to go by."""
    redone = case.redone
    said = []
    if redone is not None:
        result = "NaN" if math.isnan(redone.peak) else "infinite"
        said = [f"redone in {dtype_name(redone.dtype)} it is still {result}"]
    is_infinite = redone is not None and math.isinf(redone.peak)
    # A pole at an end of the domain has results on one side only.
    nearby = (redo(case.event, case.output, partial(_nudge, by=by)) for by in (1e-3, -1e-3))
    # In float64 a tiny divisor overflows, and `_pole` has found none that is zero.
    may_be_pole = is_infinite or (case.dtype == torch.float64 and case.op not in _DIVISORS)
    is_pole = may_be_pole and any(each and math.isfinite(each.peak) for each in nearby)
    if (is_pole or case.op in _OTHER_POLES) and case.stats.num_inf:
        return Explanation(
            Cause.DIVIDE_BY_ZERO,
            [f"an input lies on a pole of {case.op}", *said],
            _stay_inside(case, case.op) or [f"keep the input of {case.op} away from its poles"],
        )
    # What has overflowed is finite for smaller inputs.
    smaller = redo(case.event, case.output, _shrink) if is_infinite else None
    is_too_large = not math.isnan(redone.peak) if redone else case.stats.num_inf
    if is_too_large and (smaller is None or math.isfinite(smaller.peak)):
        return Explanation(Cause.OVERFLOW, said)
    advice = f"{case.op} has no result for some of the inputs shown: keep them inside its domain"
    return Explanation(Cause.INVALID, said, [advice])


def _blame_rounding(rounded: Rounded, epsilon: str, why: Explanation) -> None:
    dtype = dtype_name(rounded.dtype)
    is_bound = rounded.becomes != 0
    why.sentences.append(
        f"the {'bound' if is_bound else 'epsilon'} {rounded.constant:.10g} given to {rounded.op} "
        f"rounds to {rounded.becomes:g} in {dtype}, so it guards nothing"
    )
    gap = _gap_at_one(rounded.dtype)
    safe = f"1 - {gap:g}" if is_bound else epsilon
    wider = "float64" if rounded.dtype == torch.float32 else "float32"
    why.advice = [f"use {safe}, which {dtype} can hold, or compute this in {wider}"]
