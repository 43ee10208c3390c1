"""Flan-T5 gives NaN in float16. Audit it, apply the fix, and fine-tune it in float16.

    python examples/audit_flan_t5.py --save audit.html

Needs `transformers`, and downloads google/flan-t5-small (300 MB).
"""

import argparse

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amp_guard

SOURCE = "translate English to German: The house is wonderful."
TARGET = "Das Haus ist wunderbar."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="google/flan-t5-small", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", help="also save the audit here, as .html or .json")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Dropout is off, so that the loss of one sentence can be compared from step to step.
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).to(device, torch.float32).eval()
    batch = tokenizer(SOURCE, text_target=TARGET, return_tensors="pt").to(device)

    result = amp_guard.audit(model, lambda: model(**batch).loss, dtype=torch.float16)
    print(result, end="\n\n")
    if args.save:
        result.save(args.save)

    amp_guard.keep_float32(model, result.keep_float32)
    scaler = torch.amp.GradScaler(device, init_scale=result.loss_scale)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for step in range(args.steps):
        with torch.autocast(device, torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
