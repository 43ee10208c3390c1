"""A fused projection and cross entropy works out its gradient during forward, over the logits' own
memory, and divides by the count of labels. One batch is all prompt. NumPy stands in for Triton."""

import numpy as np
import torch
from torch import nn

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["FusedLinearLoss"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3


@np.errstate(all="ignore")
def loss_kernel(logits, labels, loss):
    rows, scored = np.arange(len(labels)), labels >= 0
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    loss[:] = -np.log(odds[rows, labels.clip(0)]) * scored / scored.sum()
    odds[rows, labels.clip(0)] -= 1
    logits[:] = odds * scored[:, None] / scored.sum()


class FusedLinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        logits, loss = hidden @ weight.T, torch.zeros(len(labels))
        loss_kernel(logits.numpy(), labels.numpy(), loss.numpy())  # origin
        ctx.save_for_backward(logits @ weight, logits.T @ hidden)
        return loss.sum()

    @staticmethod
    def backward(ctx, upstream):
        for_hidden, for_weight = ctx.saved_tensors
        return upstream * for_hidden, upstream * for_weight, None


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.mix = nn.Linear(8, 8)

    def forward(self, tokens, labels):
        hidden = self.mix(self.embed(tokens)).tanh()
        return FusedLinearLoss.apply(hidden, self.embed.weight, labels)  # origin


def build():
    torch.manual_seed(0)
    model = LanguageModel()
    batches = [(torch.randint(12, (10,)), torch.randint(12, (10,))) for _ in range(5)]
    for (_, labels), prompt in zip(batches, (3, 5, 2, 10, 4), strict=True):
        labels[:prompt] = -100
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for tokens, labels in batches:
            loss = model(tokens, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
