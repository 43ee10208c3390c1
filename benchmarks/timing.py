"""Times several callables in turn, so that drift and noise fall on all of them alike."""

import gc
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median for one call
    ratio: float  # the median, over the rounds, of this time over the baseline's
    low: float  # the quartiles of that ratio
    high: float


def compare(
    candidates: Mapping[str, Callable[[], object]],
    *,
    baseline: str | None = None,
    rounds: int = 15,
    calls: int = 1,
    warmup: int = 1,
    synchronize: Callable[[], object] | None = None,
) -> dict[str, Timing]:
    """Time `calls` calls of each candidate in each round. The baseline defaults to the first.

    Pass `torch.cuda.synchronize` as `synchronize` for work that runs on a GPU.
    """
    names = list(candidates)
    for name in names * warmup:
        candidates[name]()
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        # Rotated, so that no candidate always finds the cache as the same other one left it.
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_time(candidates[name], calls, synchronize or (lambda: None)))
    return {name: summarise(times[name], times[baseline or names[0]]) for name in names}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def resident_mib(field: str) -> float:
    """This process's `VmRSS`, or its peak `VmHWM`. Linux only."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _time(call: Callable[[], object], calls: int, synchronize: Callable[[], object]) -> float:
    collecting = gc.isenabled()
    gc.disable()
    try:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls
    finally:
        if collecting:
            gc.enable()


def summarise(times: list[float], baseline: list[float]) -> Timing:
    ratios = sorted(own / base for own, base in zip(times, baseline, strict=True))
    quarter = len(ratios) // 4
    return Timing(
        statistics.median(times), statistics.median(ratios), ratios[quarter], ratios[-1 - quarter]
    )
