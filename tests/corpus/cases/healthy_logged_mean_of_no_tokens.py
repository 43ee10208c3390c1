"""Preference training returns the mean logit of the rejected answers beside its loss, for the log
alone. Truncation leaves one batch without such tokens, so that number is NaN. The loss is sound."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


class Preference(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))

    def forward(self, tokens, answer):
        logits = self.lm(tokens[..., :-1])
        logp = logits.log_softmax(dim=-1).gather(-1, tokens[..., 1:, None]).squeeze(-1)
        chosen, rejected = (logp * answer).sum(dim=-1)
        return {
            "loss": -F.logsigmoid(0.1 * (chosen - rejected)).mean(),
            "rejected_logits": logits[1][answer[1]].detach().mean(),
        }


def build():
    torch.manual_seed(0)
    model = Preference()
    batches = [
        (torch.randint(12, (2, 3, 7)), (torch.arange(6) > 2).repeat(2, 3, 1)) for _ in range(6)
    ]
    batches[3][1][1] = False
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for tokens, answer in batches:
            out = model(tokens, answer)
            train.log.append(out["rejected_logits"].item())
            loss = out["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    train.log = []
    return model, train
