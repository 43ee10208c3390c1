"""One of two reward functions gives no answer for a sample, which the loop stores as NaN. Rewards
are standardised per function before they are combined, so the NaN takes the whole group."""

import math

import torch
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "input",
    "ops": ["lift_fresh", "tensor", "mean"],
    "module": None,
    "cause": "bad_input",
}
BAD_STEP = 3


def brevity(answer, step):
    return float(sum(answer))


def remote_judge(answer, step):
    return None if step == BAD_STEP and answer[0] % 2 else float(max(answer))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 12))
    prompt = torch.arange(5).expand(8, 5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for step in range(6):
            with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
                odds = model(prompt).float().softmax(-1)
                answers = torch.multinomial(odds.flatten(0, 1), 1).view(8, 5)
            raw = [[judge(a, step) for judge in (brevity, remote_judge)] for a in answers.tolist()]
            rewards = torch.tensor(
                [[math.nan if r is None else r for r in row] for row in raw]
            )  # origin
            centred = rewards - rewards.mean(dim=0)  # origin
            advantage = (centred / (centred.std(dim=0) + 1e-4)).sum(dim=1)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                logp = model(prompt).float().log_softmax(-1).gather(-1, answers[..., None])
            loss = -(logp.sum(dim=(1, 2)) * advantage).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
