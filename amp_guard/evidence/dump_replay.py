"""Runs a dump's blamed op again from its saved inputs, in its own dtype and in wider ones."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from amp_guard.evidence.dump import Dump, why_missing
from amp_guard.evidence.dump_replay_ops import Refused, allowed_op, require_small, run_checked
from amp_guard.hooks import tf32
from amp_guard.measure import merge_stats, scan_peaks, scan_stats, stats_of_row
from amp_guard.trace import equivalents, ops
from amp_guard.trace.calls import decode_call, op_of
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.operands import OpInvocation
from amp_guard.vocabulary.errors import DumpError, first_line
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.records import OpCall
from amp_guard.vocabulary.stats import TensorStats

WIDER = (torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Trial:
    """The op, run once."""

    dtype: str
    as_run: bool
    """The arguments have the dtypes that they had in the failed run."""
    stats: TensorStats | None = None
    """Of everything that the op returned or wrote, together."""
    error: str | None = None
    """Why it did not run on this machine."""
    finite: bool = False


@dataclass(frozen=True)
class Replay:
    op: str
    trials: list[Trial]
    """The first is the op as it ran."""
    conclusion: str


def replay(dump: Dump) -> Replay:
    """Run the op. It is a `DumpError` if there is none, an input is missing, or it is refused."""
    call = dump.incident.call
    try:
        if call is None:
            raise Refused("it records no call of an op; amp-guard show tells what is known")
        call = equivalents.without_unread(allowed_op(call), call)
        inputs = _inputs(call, dump)
        trials = [_trial(call, dump, None)]
        trials += [_trial(call, dump, d) for d in WIDER if dtype_name(d) != trials[0].dtype]
        if all(trial.error for trial in trials):
            raise Refused(f"{call.overload} does not run here ({trials[0].error})")
    except (Refused, RecursionError) as error:
        raise DumpError(f"{dump.path}: cannot be replayed, as {error}") from None
    return Replay(call.overload, trials, _conclusion(trials, scan_peaks(inputs).finite))


def _inputs(call: OpCall, dump: Dump) -> list[Tensor]:
    tagged = tensors_in([call.args, *call.kwargs.values()], dict)
    names = [each["tensor"] for each in tagged if isinstance(each.get("tensor"), str)]
    for name in names:
        if name not in dump.tensors:
            raise Refused(f"{name} is not in it: {why_missing(dump, name)}")
    inputs = [dump.tensors[name] for name in names]
    require_small("inputs", sum(tensor.numel() for tensor in inputs))
    return inputs


def _trial(call: OpCall, dump: Dump, dtype: torch.dtype | None) -> Trial:
    label = _own_dtype(dump) if dtype is None else dtype_name(dtype)
    try:
        results = _results(call, dump, dtype)
    except Refused:
        raise
    except Exception as error:  # arguments that make no sense
        return Trial(label, dtype is None, error=first_line(error))
    floating = [t for t in results if t.is_floating_point() or t.is_complex()] or results
    stats = stats_of_row(merge_stats(scan_stats(floating).rows))
    return Trial(label, dtype is None, stats, finite=stats.finite)


def _results(call: OpCall, dump: Dump, dtype: torch.dtype | None) -> list[Tensor]:
    """Run the CPU's kernel, or else do as a GPU's does: compute in float32, and round."""
    if equivalents.of(op_of(call)) is None:
        # The CPU may lack this dtype, or this mix of dtypes.
        with suppress(RuntimeError):
            return _run(call, dump, dtype)
    dtypes = [dtype] if dtype else [tensor.dtype for tensor in _inputs(call, dump)]
    results = _run(call, dump, torch.float64 if torch.float64 in dtypes else torch.float32)
    recorded = [vars(torch).get(output.dtype or "") for output in dump.incident.outputs]
    for position, (result, own) in enumerate(zip(results, recorded, strict=False)):
        if result.is_floating_point() and isinstance(own, torch.dtype) and own.is_floating_point:
            results[position] = result.to(dtype or own)
    return results


def _run(call: OpCall, dump: Dump, dtype: torch.dtype | None) -> list[Tensor]:
    try:
        op, args, kwargs = decode_call(call, dump.tensors, dtype)
    except ValueError as error:
        raise Refused(first_line(error)) from None
    with torch.no_grad(), torch.random.fork_rng([]), tf32.disabled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)  # dropout then drops the same in each dtype
        result = run_checked(op, args, kwargs)
    return OpInvocation(ops.describe(op), tuple(args), kwargs, result).outputs()


def _own_dtype(dump: Dump) -> str:
    """Return the result's dtype, since a cast or a sum is named for what it has to fit in."""
    infos = [*dump.incident.outputs, *dump.incident.inputs]
    return next((i.dtype for i in infos if i.dtype and "float" in i.dtype), "its own dtype")


def _conclusion(trials: Sequence[Trial], inputs_finite: bool) -> str:
    own, *others = trials
    if own.finite:
        return (
            f"Not reproduced: here the op is finite in {own.dtype}. "
            "This CPU's kernel may round or accumulate differently from the run's."
        )
    if cures := [trial.dtype for trial in others if trial.finite]:
        start = "It is" if own.error else f"It fails in {own.dtype}, and is"
        others_too = f"{', '.join(cures[:-1])} and " if cures[:-1] else ""
        return f"{start} finite in {others_too}{cures[-1]}."
    if not inputs_finite:
        return "No dtype helps: the op's inputs already hold NaN or an infinity."
    return "No dtype helps this op: the fault is in the values that reach it."
