"""A small regression, whose loop each test changes in one place."""

import contextlib
import importlib.util
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import amp_guard

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))


def load(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parent / f"cases/{name}.py")
    case = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def mlp(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 2)).to(dtype)


class Loop:
    """Each hook is given the loop."""

    rows = 16

    def __init__(self, model=None, optimizer=None, *, autocast=None, scale=None, **hooks):
        self.model = model or mlp()
        self.parameters = list(self.model.parameters())
        self.optimizer = (optimizer or adam(0.01))(self.parameters)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        self.autocast, self.number, self.losses = autocast, 0, []
        self.generator = torch.Generator().manual_seed(1)
        self.hooks = hooks

    @property
    def gradients(self):
        return [p.grad for p in self.parameters if p.grad is not None]

    def forward(self):
        x = torch.randn(self.rows, 8, generator=self.generator)
        autocast = (
            torch.autocast("cpu", self.autocast) if self.autocast else contextlib.nullcontext()
        )
        with autocast:
            self.output = self.model(x.to(self.parameters[0].dtype)).float()
        self.loss = F.mse_loss(self.output, 2 * x[:, :2])
        return self.hooks["loss"](self) if "loss" in self.hooks else self.loss

    def backward(self):
        self.scaler.scale(loss := self.forward()).backward()
        self.losses.append(loss.item())

    def update(self):
        self.scaler.step(self.optimizer)  # update
        self.scaler.update()

    def step(self):
        self.optimizer.zero_grad()
        self.hooks.get("backward", Loop.backward)(self)
        self.hooks.get("edit", id)(self)
        self.hooks.get("update", Loop.update)(self)
        self.hooks.get("after", id)(self)
        self.number += 1

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def alerts(self, steps, *, per_step=False, **options):
        guard = amp_guard.check(max_dumps=0, **options)
        for _ in range(steps if per_step else 1):
            with guard:
                self.run(1 if per_step else steps)
                self.optimizer.zero_grad()
        assert options or guard.incidents == []
        return guard.alerts

    def alert(self, steps, kind, **options):
        (alert,) = self.alerts(steps, **options)
        assert (alert.harm, alert.cause) == ("alert", kind)
        return alert


def adam(rate, **options):
    return lambda parameters: torch.optim.Adam(parameters, rate, **options)


def sgd(rate, **options):
    return lambda parameters: torch.optim.SGD(parameters, rate, **options)


def source(alert):
    return alert.frame.source.strip()
