"""Runs a dump's blamed op again from its saved inputs, in its own dtype and in wider ones."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_guard.evidence.dump_reader import Dump, why_missing
from amp_guard.evidence.dump_replay_ops import Refused, arithmetic, prepare, require_small
from amp_guard.measure import merge_stats, scan_peaks, scan_stats, stats_of_row
from amp_guard.trace import ops
from amp_guard.trace.calls import decode_call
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

    @property
    def finite(self) -> bool:
        return self.stats is not None and self.stats.finite


@dataclass(frozen=True)
class Replay:
    op: str
    trials: list[Trial]
    """The first is the op as it ran."""
    conclusion: str


def replay(dump: Dump) -> Replay:
    """Raises `DumpError` if the dump has no op, lacks an input, or asks for a call not allowed."""
    call = dump.incident.call
    try:
        if call is None:
            raise Refused("it records no call of an op; amp-guard show tells what is known")
        name = arithmetic(call.overload)
        inputs = _inputs(call, dump)
        trials = [_run(name, call, dump, None)]
        trials += [_run(name, call, dump, d) for d in WIDER if dtype_name(d) != trials[0].dtype]
        if all(trial.error for trial in trials):
            raise Refused(f"{call.overload} does not run here ({trials[0].error})")
    except (Refused, RecursionError) as error:
        raise DumpError(f"{dump.path}: cannot be replayed, as {error}") from None
    return Replay(call.overload, trials, _conclusion(trials, scan_peaks(inputs).finite))


def _inputs(call: OpCall, dump: Dump) -> list[Tensor]:
    names = list(_references([call.args, list(call.kwargs.values())]))
    for name in names:
        if name not in dump.tensors:
            raise Refused(f"{name} is not in it: {why_missing(dump, name)}")
    inputs = [dump.tensors[name] for name in names]
    require_small("inputs", sum(tensor.numel() for tensor in inputs))
    return inputs


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("tensor"), str):
        yield value["tensor"]
    elif isinstance(value, list):
        for item in value:
            yield from _references(item)


def _run(name: str, call: OpCall, dump: Dump, dtype: torch.dtype | None) -> Trial:
    try:
        op, args, kwargs = decode_call(call, dump.tensors, dtype)
    except ValueError as error:
        raise Refused(first_line(error)) from None
    label = _own_dtype(dump) if dtype is None else dtype_name(dtype)
    try:
        with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)  # dropout then drops the same in each dtype
            function, args, kwargs = prepare(name, op, args, kwargs)
            # An in-place op over lists returns nothing.
            results = tensors_in(function(*args, **kwargs))
            results = results or OpInvocation(ops.describe(op), tuple(args), kwargs).written()
    except Refused:
        raise
    except Exception as error:  # no CPU kernel for this dtype, or arguments that make no sense
        return Trial(label, dtype is None, error=first_line(error))
    if name == "ctc_loss":
        results = results[:1]  # the rest is its workspace, which is -inf in a healthy run too
    floating = [t for t in results if t.is_floating_point() or t.is_complex()] or results
    return Trial(label, dtype is None, stats_of_row(merge_stats(scan_stats(floating).rows)))


def _own_dtype(dump: Dump) -> str:
    """The result's, since a cast or an accumulation is named for what it has to fit in."""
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
        return f"{start} finite in {_listed(cures)}."
    if not inputs_finite:
        return "No dtype helps: the op's inputs already hold NaN or an infinity."
    return "No dtype helps this op: the fault is in the values that reach it."


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
