"""A small regression that has learnt its task by `FAULT`, and ways to spoil it there."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

import amp_guard

FAULT, STEPS = 64, 70
ROWS = [3, 11]


def data(steps=STEPS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(steps, 16, 4, generator=generator)
    noise = 0.1 * torch.randn(steps, 16, 1, generator=generator)
    return [[x, x[:, :1] - x[:, 1:2].abs() + each] for x, each in zip(inputs, noise, strict=True)]


def with_bad_rows(batches, at=FAULT):
    batches[at][0][ROWS] *= 1000
    return batches


def perceptron(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), *more, nn.ReLU(), nn.Linear(16, 1))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.03, momentum=0.8)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.02)


class Run:
    def __init__(self, batches=None, model=None, optimizer=sgd, dtype=None, accumulate=1):
        self.batches, self.model = batches or data(), model or perceptron()
        self.optimizer = optimizer([p for p in self.model.parameters() if p.requires_grad])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=dtype is torch.float16)
        self.dtype, self.accumulate, self.events = dtype, accumulate, {}

    def loss(self, x, y):
        return F.mse_loss(self.model(x).float(), y)

    def at(self, step, event):
        """`event` is given the run just before that batch."""
        self.events[step] = event
        return self

    def train(self, start=0, stop=None):
        for number, batch in list(enumerate(self.batches))[start:stop]:
            if number in self.events:
                self.events[number](self)
            with torch.autocast("cpu", self.dtype, enabled=self.dtype is not None):
                loss = self.loss(*batch) / self.accumulate
            self.scaler.scale(loss).backward()
            if (number + 1) % self.accumulate == 0:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
        return self

    def incidents(self, **options):
        guard = amp_guard.check(**{"spikes": True, "max_dumps": 0, **options})
        with contextlib.suppress(amp_guard.NumericsError), guard:
            self.train()
        return guard.incidents


def multiply_rate(factor):
    def event(run):
        run.optimizer.param_groups[0]["lr"] *= factor

    return event


def flip_a_bit(run):
    run.model[-1].weight.detach().numpy()[0] *= [2.0**20] + [1] * 15
