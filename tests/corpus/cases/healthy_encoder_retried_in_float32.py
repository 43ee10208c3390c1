"""A frozen image encoder is tried in float16. When its latents are not finite, the loop encodes
that batch again in float32, so the denoiser only ever sees good latents."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "healthy"}


def build():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.LayerNorm(16)).requires_grad_(
        False
    )
    encoder[0].weight *= 150
    encoder[1].weight *= 150
    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 16))
    batches = [(torch.randn(4, 8), torch.randn(4, 16)) for _ in range(6)]
    batches[3][0].mul_(8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for image, noise in batches:
            with torch.no_grad():
                with torch.autocast("cpu", dtype=torch.float16):
                    latent = encoder(image)
                if not latent.isfinite().all():
                    train.refused += 1
                    latent = encoder(image)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.mse_loss(model(latent.float() + noise), noise)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    train.refused = 0
    return model, train
