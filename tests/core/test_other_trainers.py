import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_guard
from tests.support import BACKWARD, FORWARD, assert_same, batches, caught, line_of, net

FAULTS = pytest.mark.parametrize(("fault", "line"), [(FORWARD, "log"), (BACKWARD, "pole")])


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net(dropout=0.1)

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.net(x), labels)}


def hugging_face(data):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        bf16=True,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    model, samples = WithLoss(), [{"x": x, "labels": y} for x, y in data]
    transformers.Trainer(
        model, arguments, train_dataset=samples, data_collator=lambda items: items[0]
    ).train()
    return model


def accelerate(data):
    library = pytest.importorskip("accelerate")
    accelerator = library.Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2
    )
    plain = WithLoss()
    model, optimizer = accelerator.prepare(plain, torch.optim.AdamW(plain.parameters()))
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(x, y)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return plain


def fabric(data):
    from lightning.fabric import Fabric

    launcher, plain = Fabric(accelerator="cpu", precision="bf16-mixed"), WithLoss()
    model, optimizer = launcher.setup(plain, torch.optim.AdamW(plain.parameters()))
    for number, (x, y) in enumerate(data):
        launcher.backward(model(x, y)["loss"])
        if number % 2:
            launcher.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
    return plain


TRAINERS = pytest.mark.parametrize("fit", [hugging_face, accelerate, fabric])


@TRAINERS
@FAULTS
def test_the_model_s_line_is_blamed_and_not_the_trainer_s(fit, fault, line, depth):
    data = batches(bad={3: fault})
    with caught(depth=depth) as info:
        fit(data)
    found = info.value.incident
    assert (line_of(found), found.module) == (line, "net.root" if line == "pole" else "net")
    assert found.notes == []
    assert fit is hugging_face or found.step == 1  # that one shuffles


@TRAINERS
def test_a_healthy_run_is_unchanged(fit):
    expected = fit(batches()).state_dict()
    with amp_guard.check() as guard:
        model = fit(batches())
    assert_same(model.state_dict(), expected)
    assert (guard.incidents, guard.run.step) == ([], 3)


@TRAINERS
def test_a_bad_step_is_dropped(fit):
    with amp_guard.check(skip_bad_steps=1) as guard:
        model = fit(batches(bad={3: BACKWARD}))
    assert [found.skipped for found in guard.incidents] == [True]
    assert amp_guard.all_finite(model.state_dict())
