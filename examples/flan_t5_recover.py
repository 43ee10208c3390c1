"""Fine-tunes a model that overflows in float16, and lets the guard repair it as it goes.

python examples/flan_t5_recover.py    # downloads google/flan-t5-small (300 MB)

The first step overflows, and is dropped. On a CPU, float16 is slow and this takes minutes.
"""

import logging

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amp_guard

PAIRS = {
    "translate English to German: The house is wonderful.": "Das Haus ist ganz prima.",
    "translate English to German: The book is wonderful.": "Das Buch ist ganz prima.",
}


def fine_tune(name: str, steps: int = 24) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device).train()
    batch = tokenizer(list(PAIRS), text_target=list(PAIRS.values()), return_tensors="pt").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device)

    losses = []
    with amp_guard.check(recover=10, max_dumps=0) as guard:
        for step in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, dtype=torch.float16):
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            print(f"step {step:2}  loss {losses[-1]:.3f}", flush=True)

    for incident in guard.incidents:
        print(f"{incident.remedy}: {incident.headline}")
    return losses


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    fine_tune("google/flan-t5-small")
