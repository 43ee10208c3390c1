"""The host time that the guard adds to a step, beside that of a hand-written `isfinite` loop.

    python -m benchmarks.host [--only llama rollout] [--device cpu] [--rounds N]

The models have the layer and tensor counts of real ones and almost no arithmetic, so a step is
the host's share of the full-size model's. Exits with 1 if a ratio is over its limit.

"Idle" is the host time from the end of the guard's wait for its scans to the start of the
optimizer's own code. A GPU has nothing queued for that long.
"""

import argparse
import contextlib
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import amp_guard
from amp_guard import measure
from amp_guard.measure import result
from benchmarks.step import Candidate, add_lengths, check_by_hand, compare_steps
from benchmarks.timing import Timing, markdown_table

HEADER = ["Workload", "Unguarded", "`isfinite` by hand", "Guard", "Limit", "Met", "Idle", "Waits"]


class Training:
    """Autocast, clipping and fused AdamW; in float16 with a scaler, else in bfloat16."""

    def __init__(
        self, model: nn.Module, loss: Callable[[], Tensor], device: str, scaled: bool = False
    ) -> None:
        self.model, self.loss, self.device = model.to(device), loss, torch.device(device).type
        self.dtype = torch.float16 if scaled else torch.bfloat16
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(self.device, init_scale=16, enabled=scaled)
        self.averaged: list[tuple[Tensor, Tensor]] = []
        """Each weight that has a moving average, after that average."""

    def step(self, by_hand: bool = False) -> None:
        with torch.autocast(self.device, self.dtype):
            loss = self.loss()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if by_hand:
            check_by_hand(loss, self.model)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.averaged:
            with torch.no_grad():
                for average, weight in self.averaged:
                    average.lerp_(weight, 0.01)


class Rollout:
    """Twenty calls of a small policy under `no_grad`."""

    def __init__(self, device: str) -> None:
        layers = nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
        self.model = nn.Sequential(*layers).to(device)
        self.observation = torch.randn(1, 16, device=device)

    @torch.no_grad()
    def step(self, by_hand: bool = False) -> None:
        for _ in range(20):
            output = self.model(self.observation)
            if by_hand and not output.isfinite().all():
                raise FloatingPointError
            output.argmax().item()


def language_model(model: nn.Module, device: str, scaled: bool = False) -> Training:
    tokens = torch.randint(32, (1, 4), generator=torch.Generator().manual_seed(0)).to(device)
    return Training(model, lambda: model(tokens, labels=tokens).loss, device, scaled)


def llama(device: str) -> Training:
    config = transformers.LlamaConfig(
        num_hidden_layers=32,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocab_size=32,
    )
    return language_model(transformers.LlamaForCausalLM(config), device)


def llama_with_average(device: str) -> Training:
    work = llama(device)
    average = copy.deepcopy(work.model).requires_grad_(False)
    work.averaged = list(zip(average.parameters(), work.model.parameters(), strict=True))
    return work


def gpt2_with_scaler(device: str) -> Training:
    config = transformers.GPT2Config(n_layer=12, n_embd=16, n_head=2, vocab_size=32)
    return language_model(transformers.GPT2LMHeadModel(config), device, scaled=True)


def resnet50(device: str) -> Training:
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, num_labels=4)
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(2, 3, 32, 32, device=device), torch.arange(2, device=device)
    return Training(model, lambda: F.cross_entropy(model(images).logits, labels), device)


def perceptron(device: str) -> Training:
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    x = torch.randn(8, 16, device=device)
    return Training(model, lambda: F.mse_loss(model(x), x), device)


# Each with the most that its guarded step may take, over the unguarded one.
WORKLOADS: dict[str, tuple[Callable[[str], Training | Rollout], float]] = {
    "llama": (llama, 1.04),
    "llama_with_average": (llama_with_average, 1.04),
    "gpt2_with_scaler": (gpt2_with_scaler, 1.06),
    "resnet50": (resnet50, 1.08),
    "perceptron": (perceptron, 1.5),
    "rollout": (Rollout, 2.5),
}


def time_workload(
    work: Training | Rollout, device: str, rounds: int, steps: int
) -> dict[str, Timing]:
    candidates = {
        "unguarded": Candidate(work.step),
        "guarded": Candidate(work.step, amp_guard.check),
        "by_hand": Candidate(lambda: work.step(by_hand=True)),
    }
    module = torch.get_device_module(device)
    return compare_steps(
        candidates,
        rounds=rounds,
        steps=steps,
        synchronize=lambda: module.synchronize(device),
        average=statistics.median,
    )


def idle_time(
    step: Callable[[], object], optimizer: torch.optim.Optimizer, device: str, steps: int
) -> tuple[float, float]:
    """The median seconds from the guard's wait to the optimizer's code, and the waits a step."""
    transfer = result._transfer
    waited: list[float] = []
    gaps: list[float] = []

    def timed_transfer(*args: Any, **kwargs: Any) -> Any:
        numbers = transfer(*args, **kwargs)
        waited.append(time.perf_counter())
        return numbers

    def before_update(*args: Any) -> None:
        now = time.perf_counter()
        if waited:
            gaps.append(now - waited[-1])

    # An optimizer's own pre-hooks run right after the global ones, of which the guard's is one.
    with (
        measure.defer_on_cpu() if device == "cpu" else contextlib.nullcontext(),
        mock.patch.object(result, "_transfer", timed_transfer),
        optimizer.register_step_pre_hook(before_update),
        amp_guard.check(),
    ):
        step()
        gaps.clear()
        before = measure.read_back_count()
        for _ in range(steps):
            waited.clear()
            step()
        waits = measure.read_back_count() - before
    if not gaps:
        raise RuntimeError("no update came after a wait in amp_guard.measure.result._transfer")
    return statistics.median(gaps), waits / steps


def added(timing: Timing, unguarded: Timing) -> str:
    return f"{(timing.ratio - 1) * unguarded.seconds * 1e3:+.2f} ms, {timing.ratio:.3f}x"


def row(name: str, device: str, rounds: int, steps: int) -> list[str]:
    build, limit = WORKLOADS[name]
    torch.manual_seed(0)
    work = build(device)
    unguarded, guarded, by_hand = time_workload(work, device, rounds, steps).values()
    idle = ["-", "-"]
    if isinstance(work, Training):
        seconds, waits = idle_time(work.step, work.optimizer, device, rounds)
        idle = [f"{seconds * 1e6:,.0f} µs", f"{waits:.3g}"]
    return [
        name,
        f"{unguarded.seconds * 1e3:.2f} ms",
        added(by_hand, unguarded),
        added(guarded, unguarded),
        f"{limit}x",
        "yes" if guarded.ratio <= limit else "no",
        *idle,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    add_lengths(parser, rounds=25, steps=5)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    rows = [row(name, args.device, args.rounds, args.steps) for name in args.only]
    print(f"{args.device}, one thread, torch {torch.__version__}\n\n{markdown_table(HEADER, rows)}")
    return int(any(cells[HEADER.index("Met")] == "no" for cells in rows))


if __name__ == "__main__":
    sys.exit(main())
