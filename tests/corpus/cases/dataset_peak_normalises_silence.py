"""A Dataset scales each clip by its own peak, in the training process. Clip 14 is pure silence."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

EXPECT = {
    "verdict": "fault",
    "phase": "forward",
    "ops": ["div"],
    "module": None,
    "cause": "invalid",
}
BAD_STEP = 3
PHASE_WITHOUT_TRACING = "input"


class Clips(Dataset):
    def __init__(self):
        self.waves = torch.randn(24, 64)
        self.waves[14] = 0

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        wave = self.waves[index]
        return {"audio": wave / wave.abs().max(), "speaker": index % 3}  # origin


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
    loader = DataLoader(Clips(), batch_size=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def train():
        losses = []
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(batch["audio"]), batch["speaker"])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, train
