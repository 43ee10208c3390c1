"""A training step with the guard over one without, beside the tools that it replaces.

    python -m benchmarks.step [reference|large|callback|sampled] [--only default op] [--rounds N]

Candidates take turns, each with one block of steps a round. The first step of a block is not
timed, so the figures are those of a long run. Times are the process's CPU time, on one thread,
which leaves out waiting for a shared core. The margin falls with the root of `--rounds`;
`reference --only default --rounds 100` spends all its time on the default's ratio.

`sampled` times `spikes` and `recover` on the reference step. They do most of their work on a few
steps, so each of its rounds is 100 steps long, and every step is timed, the guard's entry too.

The step is in float32 unless `--dtype` says otherwise. A CPU that emulates bfloat16 has a slower
step for the same work by the guard, which flatters the ratios.
"""

import argparse
import contextlib
import copy
import ctypes
import itertools
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import amp_guard
from benchmarks.reference import VOCABULARY, reference_batch, reference_model
from benchmarks.timing import Timing, markdown_table, summarise

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TWENTY_WATCHES = [
    amp_guard.Watch("threshold", target="grads", **{f"{statistic}_gt": 10.0**power})
    for statistic in ("max", "min", "max_min", "mean", "sd")
    for power in (3, 4, 5, 6)
]
GUARDS: dict[str, dict[str, Any]] = {
    "default": {},
    "module": {"depth": "module"},
    "op": {"depth": "op"},
    "watches": {"watch": TWENTY_WATCHES},
}
SAMPLED: dict[str, dict[str, Any]] = {"spikes": {"spikes": True}, "recover": {"recover": 10}}
LABELS = {
    "unguarded": "unguarded",
    "again": "unguarded again",
    "default": "guarded",
    "module": 'guarded, depth="module"',
    "op": 'guarded, depth="op"',
    "watches": "guarded, 20 watches on all gradients",
    "spikes": "guarded, spikes=True",
    "recover": "guarded, recover=10",
    "by_hand": "isfinite by hand",
    "transformers": "DebugUnderflowOverflow",
    "anomaly": "detect_anomaly",
}


@dataclass(frozen=True)
class Candidate:
    """A step, and the block in which it runs."""

    step: Callable[[], object]
    block: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    def times(
        self, steps: int, synchronize: Callable[[], object], clock: Callable[[], float]
    ) -> list[float]:
        with self.block():
            self.step()
            synchronize()
            marks = [clock()]
            for index in range(steps):
                self.step()
                # A wait after every step would keep the host from running ahead of a GPU.
                if index == steps - 1:
                    synchronize()
                marks.append(clock())
        return [stop - start for start, stop in itertools.pairwise(marks)]


def compare_steps(
    candidates: Mapping[str, Candidate],
    *,
    rounds: int,
    steps: int,
    synchronize: Callable[[], object] = lambda: None,
    average: Callable[[list[float]], float] = statistics.fmean,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Time one step of each candidate against the first's, after a round to warm up."""
    names = list(candidates)
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in turns(names, rounds + 1):
        times[name].append(average(candidates[name].times(steps, synchronize, clock)))
    return {name: summarise(times[name][1:], times[names[0]][1:]) for name in names}


def turns(names: Sequence[str], rounds: int) -> list[str]:
    """Each round starts one name later, so that drift falls on all of them alike."""
    return [names[(turn + i) % len(names)] for turn in range(rounds) for i in range(len(names))]


def keep_freed_memory() -> None:
    """glibc otherwise returns tensors to the system, and page faults vary from step to step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def check_by_hand(loss: torch.Tensor, model: nn.Module) -> None:
    if not loss.isfinite():
        raise FloatingPointError
    for parameter in model.parameters():
        if not (parameter.isfinite().all() and parameter.grad.isfinite().all()):
            raise FloatingPointError


class Trainee:
    def __init__(
        self, model: nn.Module, loss: Callable[[nn.Module], torch.Tensor], dtype: torch.dtype
    ) -> None:
        self.model, self.loss, self.dtype = model, loss, dtype
        self.device = next(model.parameters()).device.type
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        self.scaler = torch.amp.GradScaler(self.device, enabled=dtype == torch.float16)

    def step(self, by_hand: bool = False) -> None:
        narrow = self.dtype != torch.float32
        with torch.autocast(self.device, self.dtype if narrow else None, enabled=narrow):
            loss = self.loss(self.model)
        self.scaler.scale(loss).backward()
        if by_hand:
            check_by_hand(loss, self.model)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def unguarded(self) -> Candidate:
        return Candidate(self.step)

    def guarded(self, **options: Any) -> Candidate:
        guard = amp_guard.check(**options)
        return Candidate(self.step, lambda: guard)


def gpt2(dtype: torch.dtype, **size: int) -> Trainee:
    batch = reference_batch()
    return Trainee(reference_model(**size), lambda model: model(**batch).loss, dtype)


def time_loop(trainee: Trainee, only: Sequence[str], rounds: int, steps: int) -> dict[str, Timing]:
    candidates = {
        "again": trainee.unguarded(),
        **{name: trainee.guarded(**options) for name, options in GUARDS.items()},
        "by_hand": Candidate(lambda: trainee.step(by_hand=True)),
        "anomaly": Candidate(trainee.step, torch.autograd.detect_anomaly),
    }
    if "transformers" in only:
        from transformers.debug_utils import DebugUnderflowOverflow

        # Its hooks cannot be removed, so it gets a model of its own.
        hooked = Trainee(copy.deepcopy(trainee.model), trainee.loss, trainee.dtype)
        DebugUnderflowOverflow(hooked.model)
        candidates["transformers"] = hooked.unguarded()
    chosen = {"unguarded": trainee.unguarded()} | {name: candidates[name] for name in only}
    return compare_steps(chosen, rounds=rounds, steps=steps, clock=time.process_time)


def reference(
    dtype: torch.dtype, only: Sequence[str], rounds: int, steps: int
) -> dict[str, Timing]:
    names = [name for name in list(LABELS)[1:] if name not in SAMPLED]
    return time_loop(gpt2(dtype), only or names, rounds, steps)


def sampled(
    dtype: torch.dtype, only: Sequence[str], rounds: int, steps: int, **size: int
) -> dict[str, Timing]:
    """Each candidate trains a model of its own on the same batches, five steps at a turn."""
    options = {"unguarded": {"enabled": False}}
    options |= {name: (GUARDS | SAMPLED)[name] for name in only or SAMPLED}
    guards = {name: amp_guard.check(**given) for name, given in options.items()}
    trainees = {name: on_new_batches(dtype, **size) for name in guards}
    seconds = {name: [0.0] * (rounds + 1) for name in guards}
    turns_a_round = max(steps // 5, 1)
    for number, name in enumerate(turns(list(guards), (rounds + 1) * turns_a_round)):
        start = time.process_time()
        with guards[name]:
            for _ in range(5):
                trainees[name].step()
        spent = (time.process_time() - start) / (5 * turns_a_round)
        seconds[name][number // len(guards) // turns_a_round] += spent
    assert not any(guard.incidents for guard in guards.values())
    return {name: summarise(seconds[name][1:], seconds["unguarded"][1:]) for name in guards}


def on_new_batches(dtype: torch.dtype, **size: int) -> Trainee:
    """With one batch the loss would be smooth, and the spike detector would have it too easy."""
    generator, shape = torch.Generator().manual_seed(0), reference_batch()["labels"].shape

    def loss(model: nn.Module) -> torch.Tensor:
        ids = torch.randint(VOCABULARY, shape, generator=generator)
        return model(input_ids=ids, labels=ids).loss

    return Trainee(reference_model(**size), loss, dtype)


def large(dtype: torch.dtype, only: Sequence[str], rounds: int, steps: int) -> dict[str, Timing]:
    """About ten times the reference's parameters, on the same batch."""
    return time_loop(gpt2(dtype, layers=7, width=672, heads=6), only or ["default"], rounds, steps)


def callback(dtype: torch.dtype, only: Sequence[str], rounds: int, steps: int) -> dict[str, Timing]:
    """One fit of the reference model, in which the callbacks take turns block by block."""
    import pytorch_lightning as pl

    options = {"unguarded": {"enabled": False}}
    options |= {name: GUARDS[name] for name in only or GUARDS if name in GUARDS}
    guards = {name: amp_guard.NumericsGuard(**given) for name, given in options.items()}
    order, length = turns(list(guards), rounds + 1), steps + 1
    times: dict[str, list[float]] = {name: [] for name in guards}

    class Reference(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = reference_model()

        def on_train_batch_start(self, batch: Any, index: int) -> None:
            guard = guards[order[index // length]]
            if index % length == 0:
                guard.on_train_start(self.trainer, self)
            elif index % length == 1:
                self.start = time.process_time()
            guard.on_train_batch_start(self.trainer, self, batch, index)

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            return self.model(**batch).loss

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            name = order[index // length]
            guards[name].on_train_batch_end(self.trainer, self, outputs, batch, index)
            if index % length == steps:
                times[name].append((time.process_time() - self.start) / steps)
                guards[name].on_train_end(self.trainer, self)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=1e-5)

    data = [reference_batch()] * (len(order) * length)
    precision = "32-true" if dtype == torch.float32 else "bf16-mixed"
    trainer = pl.Trainer(accelerator="cpu", precision=precision, max_epochs=1, barebones=True)
    trainer.fit(Reference(), torch.utils.data.DataLoader(data, batch_size=None))
    return {name: summarise(times[name][1:], times["unguarded"][1:]) for name in guards}


def margin(timing: Timing, rounds: int) -> float:
    """Half the width of the median ratio's 95% interval, estimated as a box plot's notch is."""
    return 1.58 * (timing.high - timing.low) / rounds**0.5


def table(timings: dict[str, Timing], rounds: int) -> str:
    rows = [
        [
            LABELS[name],
            f"{t.seconds * 1e3:,.1f}",
            f"{t.ratio:.3f}",
            f"{margin(t, rounds):.3f}" if rounds >= 8 else "-",
            f"{t.low:.3f} to {t.high:.3f}",
        ]
        for name, t in timings.items()
    ]
    return markdown_table(["Step", "ms", "Over unguarded", "Margin (95%)", "Quartiles"], rows)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="float32")


def add_lengths(parser: argparse.ArgumentParser, rounds: int = 21, steps: int = 3) -> None:
    parser.add_argument("--rounds", type=count, default=rounds)
    parser.add_argument("--steps", type=count, default=steps, help="timed steps in a block")


def main() -> None:
    benchmarks = {run.__name__: run for run in (reference, large, callback, sampled)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("which", nargs="?", choices=benchmarks)
    parser.add_argument("--only", nargs="+", choices=list(LABELS)[1:], default=[])
    add_dtype(parser)
    add_lengths(parser, rounds=0, steps=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    for name in [args.which] if args.which else benchmarks:
        rows = GUARDS | SAMPLED if name == "sampled" else LABELS.keys() - SAMPLED.keys()
        known = [each for each in args.only if each in rows]
        if args.only and not known:
            print(f"{name} has no row for {' or '.join(args.only)}\n")
            continue
        usual = (3, 100) if name == "sampled" else (21, 3)
        rounds, steps = args.rounds or usual[0], args.steps or usual[1]
        timings = benchmarks[name](DTYPES[args.dtype], known, rounds, steps)
        title = f"{name}, {args.dtype}, {rounds} rounds of {steps} steps"
        print(f"{title}\n\n{table(timings, rounds)}\n", flush=True)


if __name__ == "__main__":
    main()
