"""A real pretrained model that overflows in float16. It downloads google/flan-t5-small (300 MB).

python examples/flan_t5.py             # raises, and names the layer
python examples/flan_t5.py bfloat16    # silent
"""

import sys

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amp_guard

SOURCE = "translate English to German: The house is wonderful."
TARGET = "Das Haus ist wunderbar."


def train_one_step(name: str, dtype: torch.dtype, **options: object) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device).eval()  # dropout off
    batch = tokenizer(SOURCE, text_target=TARGET, return_tensors="pt").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)

    with amp_guard.check(**options):
        with torch.autocast(device, dtype=dtype):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


if __name__ == "__main__":
    precision = getattr(torch, sys.argv[1] if len(sys.argv) > 1 else "float16")
    print(f"loss {train_one_step('google/flan-t5-small', precision):.3f}")
