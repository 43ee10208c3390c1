"""The shared net with a loss, and a quiet Hugging Face Trainer that does not shuffle."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import net


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(dropout=0.1)

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.net(x), labels)}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *dataset):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def rows(data):
    return [{"x": x, "labels": y} for x, y in data]


def trainer(data, *callbacks, validation=None, **options):
    defaults = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "eval_strategy": "epoch" if validation else "no",
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }
    return InOrder(
        WithLoss(),
        transformers.TrainingArguments("out", **defaults | options),
        train_dataset=rows(data),
        eval_dataset=validation and rows(validation),
        data_collator=lambda items: items[0],
        callbacks=list(callbacks),
    )
