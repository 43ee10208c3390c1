import sys

import torch
from parts import Clips, Model
from torch.utils.data import DataLoader

torch.manual_seed(int(sys.argv[1]))
model = Model(float(sys.argv[2]))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
try:
    torch.save(model.state_dict(), "last.pt")
    for number, batch in enumerate(DataLoader(Clips(), 4, shuffle=True), 1):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch)["loss"] / 2
        scaler.scale(loss).backward()
        if number % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            torch.save(model.state_dict(), "last.pt")
finally:
    torch.save(model.state_dict(), "last.pt")
torch.save(model.state_dict(), "final.pt")
