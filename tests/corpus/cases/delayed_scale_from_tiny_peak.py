"""Simulated 8-bit training scales each input by the peak of the one before, kept in a recipe
object. Step 2 is nearly silent, so the next scale overflows float32. That step is fine, and so is
the batch of step 3, which meets the scale."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div", "mul", "reciprocal"],
    "module": "proj",
    "cause": "overflow",
}
BAD_STEP = 3
PHASE_WITHOUT_TRACING = "state"


@dataclass
class Recipe:
    scale: torch.Tensor
    largest: float = 448.0


class ScaledLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.recipe = Recipe(torch.ones(()))

    def forward(self, x):
        recipe = self.recipe
        coarse = (x * recipe.scale).clamp(-recipe.largest, recipe.largest).round() / recipe.scale
        recipe.scale = recipe.largest / x.detach().abs().max()  # origin
        return super().forward(coarse)


def build():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("proj", ScaledLinear(8, 16))
    model.add_module("act", nn.GELU())
    model.add_module("head", nn.Linear(16, 3))
    batches = [(torch.randn(8, 8).relu(), torch.randint(3, (8,))) for _ in range(6)]
    batches[2][0].fill_(5e-38)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        losses = []
        for x, y in batches:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
