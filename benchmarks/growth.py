"""How the time and the memory that the guard adds grow when a step grows tenfold.

    python -m benchmarks.growth [--only modules episode] [--rounds N]

Each figure is of a block of three steps on a new model, so the guard's first look at it counts too.
Time is the least CPU time over the rounds. Memory is the peak of Python's heap, plus the tensors
that are alive before the last update. Linear growth is 10x or less and quadratic growth is 100x.
Exits with 1 if one is over 20x.
"""

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import amp_guard
from benchmarks.step import count, keep_freed_memory
from benchmarks.timing import markdown_table

HEADER = ["Grows in", "Sizes", "Added ms", "Time growth", "Added KiB", "Memory growth", "Linear"]
FACTOR, LIMIT, STEPS = 10, 20, 3
# A difference below this share of the unguarded figure is too uncertain to divide by.
NOISE = 0.1


class Work:
    """`passes` runs all of one step's forward and backward passes."""

    def __init__(self, models: list[nn.Module], passes: Callable[[], object]) -> None:
        self.passes = passes
        self.optimizer = torch.optim.Adam(nn.ModuleList(models).parameters(), 1e-4, fused=True)

    def step(self, before_update: Callable[[], object] = lambda: None) -> None:
        self.passes()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()


Build = Callable[[int], Work]


class Cost(NamedTuple):
    unguarded: float
    guarded: float

    @property
    def added(self) -> float:
        return self.guarded - self.unguarded


class Bag(nn.Module):
    """One module with trained weights, frozen weights and buffers in equal numbers."""

    def __init__(self, size: int) -> None:
        super().__init__()
        for index in range(size):
            if index % 3 == 2:
                self.register_buffer(f"t{index}", torch.randn(8))
            else:
                self.register_parameter(f"t{index}", nn.Parameter(torch.randn(8), index % 3 == 0))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.stack([*self.parameters(), *self.buffers()]).mean(0)


class Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([branch(x) for branch in self]).mean(0)


def tensors(size: int) -> Work:
    model = Bag(size)
    return Work([model], lambda: model(torch.randn(4, 8)).square().mean().backward())


def modules(size: int) -> Work:
    """Side by side, since the gradients of so deep a stack would vanish or explode."""
    model = Branches(
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(size // 3 or 1)
    )
    return Work([model], lambda: model(torch.randn(4, 8)).square().mean().backward())


def micro_batches(size: int) -> Work:
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def passes() -> None:
        for _ in range(size):
            (model(torch.randn(4, 8)).square().mean() / size).backward()

    return Work([model], passes)


def calls_between_models(size: int) -> Work:
    encoder, decoder = nn.Linear(8, 8), nn.Linear(8, 1)

    def passes() -> None:
        x = encoder(torch.randn(4, 8))
        for _ in range(size):
            x = x.sin()
        decoder(x).square().mean().backward()

    return Work([encoder, decoder], passes)


def episode(size: int) -> Work:
    """REINFORCE: each action keeps its graph, and a critic runs under `no_grad` in between."""
    policy, critic = nn.Linear(8, 2), nn.Linear(8, 1)

    def passes() -> None:
        terms = []
        for _ in range(size):
            observation = torch.randn(8)
            log_probability = policy(observation).log_softmax(-1)[0]
            with torch.no_grad():
                value = critic(observation)[0]
            terms.append(log_probability * value)
        torch.stack(terms).mean().backward()

    return Work([policy], passes)


# Each with its size at 1x. At 10x the guard still records the whole step: one that has given up
# the replay would look cheap.
WORKLOADS: dict[str, tuple[Build, int]] = {
    "tensors": (tensors, 300),
    "modules": (modules, 150),
    "micro_batches": (micro_batches, 50),
    "calls_between_models": (calls_between_models, 500),
    "episode": (episode, 100),
}


def fresh(build: Build, size: int) -> Work:
    torch.manual_seed(0)
    gc.collect()
    return build(size)


def seconds_of(build: Build, size: int, guarded: bool) -> float:
    work = fresh(build, size)
    start = time.process_time()
    with amp_guard.check(enabled=guarded, max_dumps=0):
        for _ in range(STEPS):
            work.step()
    return time.process_time() - start


def tensor_bytes() -> int:
    """Of the storages that Python can reach. `tracemalloc` does not see torch's allocations."""
    found = (item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in found if tensor.layout is torch.strided)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def memory_of(build: Build, size: int, guarded: bool) -> int:
    work, held = fresh(build, size), []
    before = tensor_bytes()

    def take_stock() -> None:
        held.append(tracemalloc.get_traced_memory()[1])
        held.append(tensor_bytes() - before)

    tracemalloc.start()
    try:
        with amp_guard.check(enabled=guarded, max_dumps=0):
            for _ in range(STEPS - 1):
                work.step()
            work.step(take_stock)
    finally:
        tracemalloc.stop()
    return sum(held)


def costs(
    measure: Callable[[Build, int, bool], float], build: Build, size: int, rounds: int
) -> tuple[Cost, Cost]:
    """At 1x and at 10x. The four take turns, so that drift falls on all of them alike."""
    cases = [(each, guarded) for each in (size, FACTOR * size) for guarded in (False, True)]
    figures = [[measure(build, *case) for case in cases] for _ in range(rounds)]
    least = list(map(min, zip(*figures, strict=True)))
    return Cost(*least[:2]), Cost(*least[2:])


def growth(small: Cost, large: Cost) -> float:
    return large.added / max(small.added, NOISE * small.unguarded, sys.float_info.epsilon)


def row(name: str, size: int, rounds: int) -> list[str]:
    build = WORKLOADS[name][0]
    seconds_of(build, size, guarded=True)  # loads the kernels
    times, memories = costs(seconds_of, build, size, rounds), costs(memory_of, build, size, 1)
    return [
        name,
        f"{size}, {FACTOR * size}",
        ", ".join(f"{cost.added * 1e3:.1f}" for cost in times),
        f"{growth(*times):.1f}x",
        ", ".join(f"{cost.added / 1024:.0f}" for cost in memories),
        f"{growth(*memories):.1f}x",
        "yes" if max(growth(*times), growth(*memories)) <= LIMIT else "no",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=count, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    # A search of the libraries' objects costs the same at both sizes, and would hide the growth.
    seconds_of(micro_batches, 1, guarded=True)
    gc.collect()
    gc.freeze()
    rows = [row(name, WORKLOADS[name][1], args.rounds) for name in args.only]
    print(f"cpu, one thread, torch {torch.__version__}\n\n{markdown_table(HEADER, rows)}")
    return int(any(cells[HEADER.index("Linear")] == "no" for cells in rows))


if __name__ == "__main__":
    sys.exit(main())
