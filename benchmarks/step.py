"""A training step with the guard over one without, beside the tools that it replaces.

    python -m benchmarks.step [reference|own_time|large|tiny|callback] [--rounds N]

Each timed step enters and leaves its guard, so the cost of that is included.
"""

import argparse
import contextlib
import copy
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import nn

import amp_guard
from amp_guard.cycle import Guard
from amp_guard.cycle.instruments import Instruments
from amp_guard.cycle.probes import Probes
from amp_guard.replay.recorder import Recorder
from benchmarks.reference import reference_batch, reference_model
from benchmarks.timing import Timing, compare, markdown_table, summarise

TWENTY_WATCHES = [
    amp_guard.Watch("threshold", target="grads", **{f"{statistic}_gt": 10.0**power})
    for statistic in ("max", "min", "max_min", "mean", "sd")
    for power in (3, 4, 5, 6)
]
GUARDS: dict[str, dict[str, Any]] = {
    "default": {},
    'depth="module"': {"depth": "module"},
    'depth="op"': {"depth": "op"},
    "20 watches on all gradients": {"watch": TWENTY_WATCHES},
}


class Trainee:
    def __init__(
        self, model: nn.Module, loss: Callable[[nn.Module], torch.Tensor], dtype: torch.dtype
    ) -> None:
        self.model, self.loss, self.dtype = model, loss, dtype
        self.device = next(model.parameters()).device.type
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        self.scaler = torch.amp.GradScaler(self.device, enabled=dtype == torch.float16)

    def step(self, before_update: Callable[[], None] = lambda: None) -> None:
        with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.loss(self.model)
        self.scaler.scale(loss).backward()
        before_update()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def under(
        self, context: Callable[[], AbstractContextManager[Any]], steps: int = 1
    ) -> Callable[[], None]:
        def run() -> None:
            with context():
                for _ in range(steps):
                    self.step()

        return run

    def guarded(self, options: dict[str, Any], steps: int = 1) -> Callable[[], None]:
        guard = amp_guard.check(**options)
        return self.under(lambda: guard, steps)

    def check_by_hand(self) -> None:
        for parameter in self.model.parameters():
            if not (parameter.isfinite().all() and parameter.grad.isfinite().all()):
                raise FloatingPointError


def gpt2(**size: int) -> Trainee:
    batch = reference_batch()
    return Trainee(reference_model(**size), lambda model: model(**batch).loss, torch.bfloat16)


def reference(rounds: int) -> dict[str, Timing]:
    from transformers.debug_utils import DebugUnderflowOverflow

    trainee = gpt2()
    hooked = Trainee(copy.deepcopy(trainee.model), trainee.loss, trainee.dtype)
    DebugUnderflowOverflow(hooked.model)
    candidates = {
        "unguarded": trainee.step,
        "unguarded again": trainee.step,
        **{f"check(): {name}": trainee.guarded(options) for name, options in GUARDS.items()},
        "isfinite by hand": lambda: trainee.step(trainee.check_by_hand),
        "DebugUnderflowOverflow": hooked.step,
        "detect_anomaly": trainee.under(torch.autograd.detect_anomaly),
    }
    return compare(candidates, rounds=rounds, warmup=2)


def own_time(rounds: int) -> dict[str, Timing]:
    """The reference step over that same step less the time spent inside the guard's own code.

    A shared machine's noise cancels out of this. It misses what the guard costs torch indirectly,
    as through the caches, and so does not serve at op depth.
    """
    spent = [0.0]
    depth = [0]

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            depth[0] += 1
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                depth[0] -= 1
                spent[0] += 0 if depth[0] else time.perf_counter() - start

        return call

    shield = Instruments.shield
    entries = [(Recorder, "_before"), (Recorder, "_after"), (Probes, "_on_gradient")]
    trainee, timings = gpt2(), {}
    with contextlib.ExitStack() as stack:
        for owner, name in [*entries, (Guard, "open"), (Guard, "close")]:
            stack.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        stack.enter_context(
            mock.patch.object(Instruments, "shield", lambda *a: clocked(shield(*a)))
        )
        for name, options in GUARDS.items():
            if options.get("depth") == "op":
                continue
            step, wholes, rests = trainee.guarded(options), [], []
            step()
            for _ in range(rounds):
                spent[0], start = 0.0, time.perf_counter()
                step()
                wholes.append(time.perf_counter() - start)
                rests.append(wholes[-1] - spent[0])
            timings[name] = summarise(wholes, rests)
    return timings


def large(rounds: int) -> dict[str, Timing]:
    """About ten times the reference's parameters, on the same batch."""
    trainee = gpt2(layers=7, width=672, heads=6)
    return compare({"unguarded": trainee.step, "check()": trainee.guarded({})}, rounds=rounds)


def tiny(rounds: int) -> dict[str, Timing]:
    """Times are for one step of a two-layer perceptron, inside a block of a hundred."""
    x, y = torch.randn(16, 8), torch.randn(16, 1)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    trainee = Trainee(model, lambda model: nn.functional.mse_loss(model(x), y), torch.float32)
    candidates = {"unguarded": trainee.under(contextlib.nullcontext, 100)}
    candidates |= {name: trainee.guarded(options, 100) for name, options in GUARDS.items()}
    timings = compare(candidates, rounds=rounds)
    return {name: Timing(t.seconds / 100, t.ratio, t.low, t.high) for name, t in timings.items()}


def callback(rounds: int) -> dict[str, Timing]:
    """One fit of the reference model, in which the guards take turns batch by batch."""
    import pytorch_lightning as pl

    guards = {"unguarded": amp_guard.NumericsGuard(enabled=False)}
    guards |= {f"callback: {name}": amp_guard.NumericsGuard(**o) for name, o in GUARDS.items()}
    names = list(guards)
    times: dict[str, list[float]] = {name: [] for name in names}

    class Reference(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = reference_model()

        def on_train_batch_start(self, batch: Any, index: int) -> None:
            self.turn = names[(index + index // len(names)) % len(names)]
            self.start = time.perf_counter()
            guards[self.turn].on_train_start(self.trainer, self)
            guards[self.turn].on_train_batch_start(self.trainer, self, batch, index)

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            return self.model(**batch).loss

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            guards[self.turn].on_train_batch_end(self.trainer, self, outputs, batch, index)
            guards[self.turn].on_train_end(self.trainer, self)
            times[self.turn].append(time.perf_counter() - self.start)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=1e-5)

    data = [reference_batch()] * (len(names) * (rounds + 2))
    trainer = pl.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=1, barebones=True)
    trainer.fit(Reference(), torch.utils.data.DataLoader(data, batch_size=None))
    return {name: summarise(times[name][2:], times["unguarded"][2:]) for name in names}


def table(timings: dict[str, Timing]) -> str:
    rows = [
        [name, f"{t.seconds * 1e3:,.3f}", f"{t.ratio:.3f}", f"{t.low:.3f} to {t.high:.3f}"]
        for name, t in timings.items()
    ]
    return markdown_table(["Step", "ms", "Over unguarded", "Quartiles"], rows)


def main() -> None:
    benchmarks = {run.__name__: run for run in (reference, own_time, large, tiny, callback)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("which", nargs="?", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    for name in [arguments.which] if arguments.which else benchmarks:
        print(f"{name}\n\n{table(benchmarks[name](arguments.rounds))}\n", flush=True)


if __name__ == "__main__":
    main()
