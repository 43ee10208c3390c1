"""Hamiltonian Monte Carlo moves copies of a model's weights by autograd.grad, with no optimizer.
While it probes for a step size one trajectory diverges to NaN, and is rejected as designed."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

EXPECT = {"verdict": "healthy"}


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 1, bias=False)
    x, counts = torch.rand(16, 3), 10 + torch.rand(16, 1)
    kicks = [torch.randn(1, 3) for _ in range(6)]

    def energy_and_slope(weight):
        weight = weight.detach().requires_grad_()
        log_rate = functional_call(model, {"weight": weight}, x)
        energy = F.poisson_nll_loss(log_rate, counts) + weight.square().sum() / 2
        return energy.item(), torch.autograd.grad(energy, weight)[0]

    def train():
        energies = []
        for speed, stride in zip(kicks, (0.01, 0.02, 0.04, 50.0, 0.04, 0.04), strict=True):
            weight = model.weight.detach()
            start, slope = energy_and_slope(weight)
            before = start + speed.square().sum().item() / 2
            for _ in range(3):
                speed = speed - stride / 2 * slope
                weight = weight + stride * speed
                energy, slope = energy_and_slope(weight)
                speed = speed - stride / 2 * slope
            rise = energy + speed.square().sum().item() / 2 - before
            if math.isfinite(rise) and rise < 1:
                with torch.no_grad():
                    model.weight.copy_(weight)
            energies.append(start)
        return energies

    return model, train
