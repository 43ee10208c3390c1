"""Which differences from float32 are faults. Each rule knows the mark of one mistake.

A large error is not enough. Healthy models have them: a softmax of large logits, a mean near zero,
the residual of a good fit.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from amp_guard.auditing import sampling
from amp_guard.auditing.by_op import tables
from amp_guard.auditing.by_op.places import Place
from amp_guard.auditing.by_op.shadows import Collapse, History, Operand, Rounding, is_crowded
from amp_guard.auditing.by_op.suspects import Kind, Suspect, places_of
from amp_guard.float32.widening import NARROW, widen
from amp_guard.vocabulary.names import bare_op, dtype_name
from amp_guard.vocabulary.numbers import figure

_WAVES = {"sin", "cos", "polar"}
_WRAPS = {"remainder", "fmod", "frac"}
_ADDS = {"add", "sub", "addcmul", "addcdiv"}
_SUMS = {"sum", "nansum", "mean", "cumsum", "bincount", "index_add", "index_put", "index_put_impl"}
_SUMS |= {"put", "scatter", "scatter_add", "scatter_reduce", "index_reduce", "embedding_bag"}
_MAGNIFIES = {"log", "log1p", "exp", "acos", "atanh"}
_CANCELS = {"add", "sub", "rsub", "addcmul", "sum", "mean", "dot", "var", "std", "var_mean"}
_CANCELS |= {"std_mean", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "native_layer_norm"}
_CANCELS |= {"native_batch_norm", "native_group_norm", *_MAGNIFIES}
_COMPOUNDS = {"pow", "cumprod", "prod"}
_PROMOTES = {"add", "sub", "mul", "div"}
_LOSS_ARITHMETIC = re.compile("sum|mean|var|std|vector_norm|dot|log|exp|pow|softmax|nll")
_READS_POSITIONS = re.compile("softmax|attention|grid_sampler")
TO_INTEGERS = {"to_copy", "to"}
SEARCHES = {"argmin", "argmax", "bucketize", "searchsorted"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}

# Relative errors against float32. One rounding to bfloat16 makes about 0.002.
_LARGE = 0.1
_WAVE_OF_WHOLE_NUMBERS = 0.05
_WAVE_OF_LEARNT_ANGLES = 0.25  # a sine activation rounds its large argument like any other
_AFTER_OVERFLOW = 0.25
_JUMP = 3
_NEAR_ONE = 1e-6  # closer than that, float32 hardly tells it from 1
_MEAN_ROUNDING = 0.2  # in units of eps, as a root mean square
_MANY_ADDITIONS = 8
_SHORTEST_SERIES = 16
_LARGEST_POSITION = 2**24  # float32 has no fractions from there on


@dataclass
class ShadowedOp:
    name: str
    """Bare: `add` stands for `add_` too."""
    place: Place
    inputs: list[Operand]
    integers: list[Tensor]
    output: Operand
    rounding: Rounding | None
    """Its own, if its result is narrow."""
    redo: Callable[[], Tensor]
    """Its result in float32 from the real inputs, which leaves out the error that they bring."""
    label: str | None = None
    """What to call it, if `output` is only a part of its work."""

    @property
    def is_learnt(self) -> bool:
        return any(each.real.requires_grad for each in self.inputs)


def ends_positions(name: str) -> bool:
    """Whether the op's result no longer stands for positions."""
    return name in _WAVES or name in _WRAPS or bool(_READS_POSITIONS.search(name))


def has_offset(result: Tensor) -> bool:
    """Whether a narrow result lies so far from zero that its rounding blurs its values."""
    if result.dtype not in NARROW:
        return False
    (values,) = sampling.to_host([sampling.sample(result)])
    if not np.isfinite(values).all():
        return False
    distance = abs(float(values.mean())) * torch.finfo(result.dtype).eps * _MEAN_ROUNDING
    return is_crowded(values, distance) or bool(len(values) > 1 and values[0] and not values.std())


def is_square(op: ShadowedOp) -> bool:
    is_twice = len(op.inputs) == 2 and op.inputs[0].real.is_set_to(op.inputs[1].real)
    return op.name == "pow" or (op.name == "mul" and is_twice)


def collapse_in(op: ShadowedOp) -> Collapse | None:
    """The one that most of the result's error comes from, or one that this op makes."""
    for each in op.inputs:
        if (earlier := each.history.collapse) is not None:
            given, made = each.gap, op.output.gap
            explains = 4 * given.error >= made.error or 4 * given.distance >= made.distance
            if explains or ends_positions(op.name) or op.name == "cumprod":
                return earlier
    if op.rounding is None or not 0 < op.rounding.error < _LARGE:
        return None
    values, exact = op.output.gap[:2]
    if op.name in _PROMOTES and op.integers:
        # They take the other operand's dtype first.
        integers = sampling.sample(op.integers[0])
        promoted = sampling.to_host([integers.to(op.rounding.dtype).float(), integers.float()])
        if (promoted[0] != promoted[1]).any():
            values, exact = promoted
    whole = bool((exact == np.round(exact)).all() and exact.max() <= _LARGEST_POSITION)
    if not (whole and ((values != exact) & (exact > 0)).any()):
        series = None if op.is_learnt else _flattened_series(op.output)
        if series is None:
            return None
        whole, (values, exact) = False, series
    peak, moved = float(abs(exact).max()), float(abs(values - exact).max())
    distinct = len(np.unique(exact)), len(np.unique(values))
    return Collapse(op.rounding, whole, peak, moved, distinct)


def _flattened_series(output: Operand) -> tuple[sampling.Values, sampling.Values] | None:
    for dim, size in enumerate(output.real.shape):
        if size >= _SHORTEST_SERIES:
            index = tuple(slice(None) if n == dim else -1 for n in range(output.real.dim()))
            values, exact = sampling.to_host([output.real[index].float(), output.exact[index]])
            if not np.isfinite(exact).all():
                continue
            steps = np.diff(exact)
            if ((steps > 0).all() or (steps < 0).all()) and (np.diff(values) == 0).mean() > _LARGE:
                return values, exact
    return None


def judge(op: ShadowedOp) -> Suspect | None:
    if not math.isfinite(op.output.gap.error):
        return None
    rules = _hidden_overflow, _one, _lost_factor, _positions, _late_positions, _stalled_sum
    for rule in (*rules, _cancellation):
        if suspect := rule(op):
            return suspect
    return None


def wrong_integers(name: str, place: Place, inputs: list[Operand], share: float) -> Suspect | None:
    """For a cast to integers, a search or a comparison, `share` of whose results are wrong."""
    histories = [each.history for each in inputs if each.history.collapse]
    if not histories:
        # Too many bins for the dtype, as in `(t * 1000).long()`.
        histories, peak = [inputs[0].history], inputs[0].gap.exact.max(initial=0)
        if not any(peak > 2 * tables.last_whole_number(r.dtype) for r in histories[0].roundings):
            return None
    # A value that lies at a threshold may fall to either side after any rounding.
    is_whole = any(each.collapse and each.collapse.whole for each in histories)
    is_exact = len(histories) > 1 or (is_whole and name in ("eq", "ne"))
    if not (share and is_exact if name in COMPARISONS else share >= _LARGE):
        return None
    history = History.joined(histories)
    history.collapse = histories[0].collapse
    what = "the integers made from them" if name in TO_INTEGERS else f"the results of {name}"
    effect = f"{100 * share:.2g}% of {place.of(what)} differ from float32's"
    return _of_positions(history, place, effect)


def _one(op: ShadowedOp) -> Suspect | None:
    """A rate such as a decay has rounded to exactly 1, and this op is the first to show it."""
    if op.output.gap.error < _LARGE or op.name not in _COMPOUNDS:
        return None
    for each in op.inputs:
        if each.shadow is None or each.real.requires_grad or not each.history.path:
            continue
        values, exact, error, _ = each.gap
        lost = exact[(values == 1) & (abs(exact - 1) > _NEAR_ONE)]
        is_alone = all(other.gap.error < _LARGE for other in op.inputs if other.shadow is not None)
        if len(lost) and is_alone and op.output.gap.error > _JUMP * error:
            last = each.history.roundings[-1]
            event, places = f"{last} rounds {lost.min():.7g} to 1", op.output.history.path
            return Suspect(Kind.ONE, last, op.place, event, [_effect(op)], dict.fromkeys(places))
    return None


def _lost_factor(op: ShadowedOp) -> Suspect | None:
    """A product with a constant just under 1 has left its operand as it was.

    That is a finding where it compounds: in a loop, or in a target or an average, which later
    steps build on.
    """
    if op.name != "mul" or (own := op.rounding) is None or not op.inputs:
        return None
    if op.is_learnt and own.passes < _MANY_ADDITIONS:
        return None
    values, exact = op.output.gap[:2]
    for each in op.inputs:
        given, before = each.gap[:2]
        if each.is_outside:
            continue  # State from earlier steps is judged with what is added to it.
        if each.real.shape != op.output.real.shape or not np.array_equal(given, values):
            continue
        factors = exact[before != 0] / before[before != 0]
        if not len(factors) or np.ptp(factors) > _NEAR_ONE or not 1 - factors[0] > 10 * _NEAR_ONE:
            continue
        if not op.is_learnt or own.passes * (1 - factors[0]) >= _LARGE / 2:
            event = f"{own} multiplies by 1, and not by {factors[0]:.6g}"
            said = "its result has the very values of its input, so nothing decays"
            places = dict.fromkeys(op.output.history.path)
            return Suspect(Kind.ONE, own, op.place, event, [said], places)
    return None


def _positions(op: ShadowedOp) -> Suspect | None:
    history, gap = op.output.history, op.output.gap
    collapse, error, least = history.collapse, gap.error, _LARGE
    if op.name in _WAVES:
        if not 0 < op.inputs[-1].gap.error < _LARGE:
            return None
        # Against the wave's size, and not that of values which may all lie near a zero of it.
        error = error if op.name == "polar" else min(error, gap.distance * math.sqrt(2))
        if collapse and collapse.whole:
            least = _WAVE_OF_WHOLE_NUMBERS
        elif op.is_learnt:
            least = _WAVE_OF_LEARNT_ANGLES
    elif not (collapse and ends_positions(op.name)):
        return None
    if error < least or not history.path:
        return None
    return _of_positions(history, op.place, _effect(op))


def _late_positions(op: ShadowedOp) -> Suspect | None:
    if op.name not in _WAVES or (source := op.inputs[-1].history.arrival) is None:
        return None
    return tables.judge_angles(op.inputs[-1].real, source, op.name, op.place)


def _of_positions(history: History, shows_at: Place, effect: str) -> Suspect:
    path = history.roundings
    if (collapse := history.collapse) is not None:
        # Where autocast made the cast, the op that it served is the one in the user's code.
        first = history.path.get(collapse.rounding.place, collapse.rounding)
        what = "whole numbers" if collapse.whole else "values"
        event = f"moves {what} up to {figure(collapse.peak)} by as much as {figure(collapse.moved)}"
        before, after = collapse.distinct
        evidence = [f"{before:,} different values become {after:,}"] if after < before else []
    else:
        rest = [each for each in path if each.place != shows_at] or path
        # The errors of its terms average out.
        rest = [each for each in rest if each.op == "cumsum"] or rest
        first = next(each for each in rest if _JUMP * each.error >= max(r.error for r in rest))
        event, evidence = "rounds values too coarsely for their size", []
    kind = Kind.STALL if first.op.startswith("cumsum") else Kind.POSITIONS
    places = places_of([first, *path])
    return Suspect(kind, first, shows_at, f"{first} {event}", [*evidence, effect], places)


def _stalled_sum(op: ShadowedOp) -> Suspect | None:
    gap, own = op.output.gap, op.rounding
    if own is None or gap.error < _LARGE or op.name not in _ADDS | _SUMS:
        return None
    reached, true = (figure(float(abs(values).max())) for values in gap[:2])
    evidence = f"the sum reaches {reached}, and {true} in float32: it is {gap.error:.0%} off"
    if op.name in _SUMS:
        itself = Operand(op.output.real, op.redo(), History()).gap
        return _stall(op, own, evidence) if itself.error >= _LARGE else None
    totals = (each for each in op.inputs if op.place in each.history.path)
    total = next((each for each in totals if each.real.shape == op.output.real.shape), None)
    if total is None or own.passes < _MANY_ADDITIONS or (lost := _share_lost(op, total)) < 0.25:
        return None
    evidence = f"after {own.passes:,} additions {evidence}"
    return _stall(op, own, evidence, f"rounds away {lost:.0%} of what it adds")


def _share_lost(op: ShadowedOp, total: Operand) -> float:
    """Of what the op should have added to `total`."""
    due = op.redo()
    size = float((due - widen(total.real)).norm())
    share = float((due - widen(op.output.real)).norm()) / size if size else 0.0
    return share if math.isfinite(share) else 0.0


def _stall(
    op: ShadowedOp, own: Rounding, evidence: str, how: str = "rounds its running total"
) -> Suspect:
    places, member = places_of(op.output.history.since_product), op.output.history.member
    return Suspect(Kind.STALL, own, op.place, f"{own} {how}", [evidence], places, member=member)


def _inner_difference(op: ShadowedOp) -> ShadowedOp | None:
    """A loss averages errors away, so one of values with a large offset is judged before that."""
    if not (op.name in _CANCELS and op.name.endswith("_loss") and _has_crowded_input(op)):
        return None
    left, right = op.inputs[:2]
    real, exact = widen(left.real) - widen(right.real), left.exact - right.exact
    output = Operand(real, exact, op.output.history)
    return replace(op, output=output, label=f"the subtraction in {op.name}")


def _has_crowded_input(op: ShadowedOp) -> bool:
    gaps = (each.gap for each in op.inputs if each.shadow is not None)
    return any(is_crowded(gap.exact, gap.distance) for gap in gaps)


def _cancellation(op: ShadowedOp) -> Suspect | None:
    op = _inner_difference(op) or op
    history, error = op.output.history, op.output.gap.error
    if error < _LARGE or op.name not in _CANCELS:
        return None
    path = history.since_product
    given = max((each.gap.error for each in op.inputs if each.shadow is not None), default=0.0)
    if not (given and (path or history.collapse)) or error < _JUMP * given:
        return None
    only = "only " if given < _LARGE else ""
    effect = f"{_effect(op)}, and its inputs {only}{figure(100 * given)}%"
    if history.collapse is not None:
        suspect = _of_positions(history, op.place, effect)
        before, after = history.collapse.distinct
        if before >= max(2 * after, _SHORTEST_SERIES) and op.output.real.numel() >= before:
            return suspect
    elif _is_avoidable(op, path):
        suspect = _of_cancellation(op, path, effect)
    else:
        return None
    # At 100% all digits are lost, so an op whose inputs are already that far off loses no more.
    suspect.growth = min(error, 1.0) / given
    histories = [each.history for each in op.inputs]
    if op.name in _ADDS and len(histories) > 1:
        suspect.of_squares = all(each.has_squares for each in histories)
        if running := _shared_running_sum(histories):
            return _stall(op, running, effect)
    suspect.needs_proof = True
    return suspect


def _of_cancellation(op: ShadowedOp, path: list[Rounding], effect: str) -> Suspect:
    earlier = [each for each in path if each is not op.rounding] or path
    largest = max(each.distance for each in earlier)
    source = next(each for each in earlier if 2 * each.distance >= largest)
    is_one_op = bare_op(source.op) in ("sum", "to_copy") and not op.output.history.has_squares
    # The subtraction stands for a formula that cancels, unless one op before it is all the cause.
    if op.rounding and op.name not in _MAGNIFIES and not is_one_op:
        blamed, event = op.rounding, f"{op.rounding} cancels rounded values"
    else:
        blamed, event = source, f"{source} rounds values that then cancel"
    suspect = Suspect(Kind.CANCELLATION, blamed, op.place, event, [effect], places_of(path))
    suspect.long_sum = source if source.op == "sum" else None
    return suspect


def _shared_running_sum(histories: list[History]) -> Rounding | None:
    """The narrow `cumsum` that all these values come straight from."""
    first, *rest = (each.roundings[-1] if each.path else None for each in histories)
    return first if first and first.op == "cumsum" and all(r is first for r in rest) else None


def _is_avoidable(op: ShadowedOp, path: list[Rounding]) -> bool:
    """Otherwise a subtraction only shows the rounding of a good prediction, or of its target."""
    if any(_LOSS_ARITHMETIC.search(name) for name in (*(each.op for each in path), op.name)):
        return True
    return len(op.inputs) == 1 or _has_crowded_input(op)


def overflow_in(op: ShadowedOp) -> tuple[Rounding, float] | None:
    """A negative one is taken for a mask."""
    if op.rounding is None or op.rounding.dtype is not torch.float16:
        return None
    if float(op.output.real.max()) != math.inf:
        return None
    peak = float(op.output.exact.max())
    return (op.rounding, peak) if math.isfinite(peak) else None


def _hidden_overflow(op: ShadowedOp) -> Suspect | None:
    history = op.output.history
    if history.overflow is None or op.output.gap.error < _AFTER_OVERFLOW:
        return None
    if not op.output.real.isfinite().all():
        return None
    first, peak = history.overflow
    limit = f"{dtype_name(first.dtype)} ends at {figure(torch.finfo(first.dtype).max)}"
    evidence = [f"in float32 it reaches {figure(peak)}; {limit}", f"{_effect(op)}, but finite"]
    places = places_of([first, *(r for r in history.roundings if r.number >= first.number)])
    return Suspect(Kind.OVERFLOW, first, op.place, f"{first} overflows", evidence, places)


def _effect(op: ShadowedOp) -> str:
    error = sampling.percent(op.output.gap.error)
    return f"the result of {op.place.of(op.label or op.name)} is {error} off float32's"
