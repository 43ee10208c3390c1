import sys

import torch
from parts import Clips, Model
from transformers import Trainer, TrainingArguments

import amp_guard

torch.manual_seed(seed := int(sys.argv[1]))
arguments = TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    warmup_steps=2,
    num_train_epochs=1,
    eval_on_start=True,
    save_steps=1,
    seed=seed,
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(
    Model(float(sys.argv[2])),
    arguments,
    torch.utils.data.default_collate,
    Clips(),
    Clips(8),
    callbacks=[amp_guard.NumericsGuardCallback(**dict(pair.split("=") for pair in sys.argv[3:]))],
)
trainer.train()
torch.save(trainer.model.state_dict(), "final.pt")
