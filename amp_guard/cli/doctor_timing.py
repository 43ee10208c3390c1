"""Times a small training step with and without the guard, for `amp-guard doctor`."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import amp_guard

LAYERS, WIDTH, BATCH = 24, 64, 8
ROUNDS, WARM_UP, STEPS = 7, 3, 8


def step_times(device: torch.device) -> tuple[float, float]:
    """Seconds for a step without the guard and with it: the medians of interleaved rounds."""
    plain, guarded = _training_step(device), _training_step(device)
    without, with_guard = [], []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on ops this small, more would only wait for each other
    try:
        for _ in range(ROUNDS):
            without.append(_time(plain, device))
            with amp_guard.check():
                with_guard.append(_time(guarded, device))
    finally:
        torch.set_num_threads(threads)
    return statistics.median(without), statistics.median(with_guard)


def _training_step(device: torch.device) -> Callable[[], None]:
    """So little arithmetic that the host's time for each op is all that counts."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        blocks = [(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(LAYERS)]
        model = nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
        inputs, targets = torch.randn(2, BATCH, WIDTH).to(device)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return step


def _time(step: Callable[[], None], device: torch.device) -> float:
    def run(count: int) -> float:
        for _ in range(count):
            step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = run(WARM_UP)
    return (run(STEPS) - start) / STEPS
