"""A natural policy gradient uses no optimizer: autograd.grad, conjugate gradients, and an update by
hand. In one rollout every advantage is zero, so the solver's first step length is 0 / 0."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3
PREVENTABLE = False


def solve(product, target):
    answer, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    for _ in range(2):
        bent, before = product(direction), residual @ residual
        length = before / (direction @ bent)  # origin
        answer += length * direction
        residual -= length * bent
        direction = residual + (residual @ residual) / before * direction
    return answer


def natural_step(model, states, actions, advantages):
    weights = list(model.parameters())
    logp = model(states).log_softmax(dim=1)
    loss = -(logp.gather(1, actions) * advantages).mean()
    slope = parameters_to_vector(torch.autograd.grad(loss, weights, retain_graph=True))
    drift = F.kl_div(logp, logp.detach(), log_target=True, reduction="batchmean")
    drift_slope = parameters_to_vector(torch.autograd.grad(drift, weights, create_graph=True))

    def fisher(vector):
        parts = torch.autograd.grad(drift_slope @ vector, weights, retain_graph=True)
        return torch.cat([part.reshape(-1) for part in parts]) + 0.1 * vector

    move = solve(fisher, slope)
    vector_to_parameters(parameters_to_vector(weights).detach() - 0.05 * move, weights)
    return loss.item()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    rollouts = [
        (torch.randn(16, 4), torch.randint(3, (16, 1)), torch.randn(16, 1)) for _ in range(5)
    ]
    rollouts[BAD_STEP][2].zero_()

    def train():
        return [natural_step(model, *rollout) for rollout in rollouts]

    return model, train
