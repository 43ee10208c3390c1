"""A small transformer whose attention scores outgrow float16 as it trains. Needs no network."""

import os

import torch
import torch.nn.functional as F
from torch import nn

import amp_guard


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_qkv = nn.Linear(width, 3 * width)
        self.scale = width**-0.5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.to_qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(-2, -1) * self.scale
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -torch.inf).softmax(dim=-1) @ v


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attn(x)
        return x + self.mlp(x)


class TinyGPT(nn.Module):
    def __init__(self, vocabulary: int = 32, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def train(model: nn.Module, steps: int = 200) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(steps):
        tokens = torch.randint(32, (8, 17))
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(tokens[:, :-1])
            loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def main() -> None:
    torch.manual_seed(0)
    try:
        with amp_guard.check():
            train(TinyGPT())
    except amp_guard.NumericsError as error:
        print(f"amp_guard.NumericsError: {error}\n")
        dump = error.incident.dump
        for name in sorted(os.listdir(dump)) if dump else ():
            size = os.path.getsize(os.path.join(dump, name))
            print(f"  {os.path.join(os.path.relpath(dump), name):60}{size:>10,} bytes")
    else:
        raise SystemExit("the demo was meant to overflow, and did not")


if __name__ == "__main__":
    main()
