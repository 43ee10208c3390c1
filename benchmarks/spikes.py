"""Runs that go wrong while finite: the guard beside its peers, and its false alarms.

    python -m benchmarks.spikes [--only peers varied alarms] [--steps 100000] [--seed 0]

The peers are optional: `pip install lightning ai2-olmo-core zclip`. Each has its own defaults.
Nothing here is timed. It exits with 1 if the guard fails on a fixed run, or raises a false alarm.
"""

import argparse
import contextlib
import functools
import logging
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import amp_guard
from benchmarks import healthy_runs, varied_runs
from benchmarks.rough_runs import FAULTS, HEALTHY, Fault, Run
from benchmarks.timing import markdown_table

VARIED_RUNS = 12
HEADER = ["", "Noticed in time", "Cause named", "Saved", "Healthy runs untouched"]
VARIED_HEADER = ["Fault", "Named in time", "Not named, but harmless", "Late", "Missed or misnamed"]


class Result(NamedTuple):
    alarms: list[int]
    """The steps at which it spoke, skipped or clipped."""
    stopped: bool = False
    incidents: list[amp_guard.Incident] | None = None


def unguarded(run: Run) -> Result:
    run.train()
    return Result([])


def guarded(run: Run, **options) -> Result:
    guard, stopped = amp_guard.check(max_dumps=0, **options), True
    with contextlib.suppress(amp_guard.NumericsError), guard:
        run.train()
        stopped = False
    return Result([incident.step for incident in guard.incidents], stopped, guard.incidents)


def lightning(run: Run) -> Result:
    """It judges a step's loss after the update, and raises."""
    from lightning.fabric import Fabric
    from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException

    fabric, losses = Fabric(accelerator="cpu"), []
    with tempfile.TemporaryDirectory() as folder:
        detector = SpikeDetection(exclude_batches_path=folder)

        def after_update(step: int, loss: Tensor) -> None:
            losses.append(loss)
            detector.on_train_batch_end(fabric, loss, None, step)

        try:
            run.train(after_update=after_update)
        except TrainingSpikeException:
            return Result([len(losses) - 1], stopped=True)
    return Result([])


def olmo_core(run: Run) -> Result:
    """Its base class decides, so that each run can keep its own optimizer."""
    from olmo_core.optim import SkipStepOptimizer

    judge, skipped = SkipStepOptimizer(run.model.parameters(), {}), []

    def goes_ahead(step: int, loss: Tensor) -> bool:
        judge.latest_loss, judge.latest_grad_norm = loss, gradient_norm(run.model)
        skipped.extend([step] * bool(judge.step_skipped))
        return step not in skipped

    run.train(goes_ahead)
    return Result(skipped)


def zclip(run: Run) -> Result:
    """Its fixed limit of 1.0 is off, because that alone would touch every healthy run."""
    from zclip import ZClip

    clipper, clipped = ZClip(max_grad_norm=None), []

    def goes_ahead(step: int, loss: Tensor) -> bool:
        before = gradient_norm(run.model)
        clipper.step(run.model)
        clipped.extend([step] * bool(gradient_norm(run.model) < before))
        return True

    run.train(goes_ahead)
    return Result(clipped)


def gradient_norm(model: nn.Module) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])


CANDIDATES: dict[str, Callable[[Run], Result]] = {
    "Unguarded": unguarded,
    "Lightning `SpikeDetection`": lightning,
    "OLMo-core `SkipStepOptimizer`": olmo_core,
    "ZClip": zclip,
    "amp_guard, `recover=10`": functools.partial(guarded, recover=10),
}


def is_named(incident: amp_guard.Incident, fault: Fault) -> bool:
    rows = tuple(sorted(sample.row for sample in incident.samples))
    said = [incident.module or "", incident.headline, *incident.explanation, *incident.harmed_names]
    return (
        fault.step <= incident.step <= fault.step + fault.within
        and incident.cause in fault.causes
        and fault.name in " ".join(said)
        and (not fault.samples or rows == fault.samples)
    )


@functools.cache
def highest_good_loss(name: str, seed: int) -> float:
    """15% over the healthy twin's held-out loss; with no cure, 50% over that at the fault."""
    build, fault = FAULTS[name]
    twin = build(False, seed)
    twin.train(steps=None if fault.curable else fault.step)
    return (1.15 if fault.curable else 1.5) * twin.score() + 0.005


def row(title: str, faults: list[str], healthy: list[str], seed: int) -> list[str]:
    candidate, noticed, named, saved, untouched = CANDIDATES[title], 0, 0, 0, 0
    for name in faults:
        build, fault = FAULTS[name]
        try:
            result = candidate(run := build(True, seed))
        except ImportError as error:
            return [title, f"not installed ({error.name})", "-", "-", "-"]
        noticed += any(0 <= step - fault.step <= fault.within for step in result.alarms)
        named += bool(result.incidents) and is_named(result.incidents[0], fault)
        saved += result.stopped != fault.curable and run.score() <= highest_good_loss(name, seed)
    for name in healthy:
        untouched += not candidate(HEALTHY[name](seed)).alarms
    counts = [f"{count} of {len(faults)}" for count in (noticed, named, saved)]
    return [title, *counts, f"{untouched} of {len(healthy)}"]


def varied_row(kind: Callable[..., tuple[Run, Fault, str]], seeds: range) -> list[object]:
    counts = [0, 0, 0, 0]
    for seed in seeds:
        run, fault, description = kind(seed, True)
        first = (guarded(run, spikes=True, alerts="off").incidents or [None])[0]
        if first and is_named(first, fault):
            counts[0] += 1
            continue
        spoilt, twin = (kind(seed, planted)[0] for planted in (True, False))
        spoilt.train()
        twin.train()
        if spoilt.score() <= 1.15 * twin.score() + 0.005:
            counts[1] += 1
        else:
            counts[2 if first and is_named(first, fault._replace(within=sys.maxsize)) else 3] += 1
            said = first.headline if first else "no incident"
            print(f"{kind.__name__}, seed {seed} ({description}): {said}", file=sys.stderr)
    return [kind.__name__.replace("_", " ").capitalize(), *counts]


def false_alarms(seeds: range) -> Iterator[str]:
    """At level 1 the run goes on after one, so that every step counts."""
    for seed in seeds:
        description, train = healthy_runs.healthy_run(seed)
        with amp_guard.check(spikes=True, level=1, max_dumps=0, alerts="off") as guard:
            train()
        for incident in guard.incidents:
            yield f"seed {seed} ({description}): {incident.headline}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ["peers", "varied", "alarms"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=100_000, help="of healthy training")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    args, has_failed = parser.parse_args(arguments), False
    if "peers" in args.only:
        rows = [row(title, list(FAULTS), list(HEALTHY), args.seed) for title in CANDIDATES]
        print(markdown_table(HEADER, rows), flush=True)
        has_failed = any(len(set(cell.split(" of "))) > 1 for cell in rows[-1][1:])
    if "varied" in args.only:
        seeds = range(args.seed, args.seed + VARIED_RUNS)
        table = markdown_table(VARIED_HEADER, [varied_row(k, seeds) for k in varied_runs.KINDS])
        print(table, flush=True)
    if "alarms" in args.only:
        runs, count = math.ceil(args.steps / healthy_runs.STEPS), 0
        for alarm in false_alarms(range(args.seed, args.seed + runs)):
            count += 1
            print(alarm, flush=True)
        print(f"False alarms: {count} in {runs * healthy_runs.STEPS:,} steps of {runs} runs")
        has_failed |= count > 0
    return int(has_failed)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("amp_guard").setLevel(logging.CRITICAL)
    sys.exit(main())
