"""The audit of the backward pass: wrong gradients are named, and right ones get no alert."""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_guard
from tests.audit.gradient_grading import CAUSES, HEALTHY, PATHS, assert_named, assert_quiet
from tests.corpus import grading
from tests.support import assert_same, line_of

pytestmark = pytest.mark.usefixtures("sandbox")


def test_every_case_is_graded():
    assert {*CAUSES, *HEALTHY} == {path.stem for path in PATHS}


@pytest.mark.parametrize("name", CAUSES)
def test_a_fault_is_named(name):
    assert_named(grading.load(name, PATHS[0]))


@pytest.mark.parametrize("name", [*CAUSES, *HEALTHY])
def test_a_right_gradient_gets_no_alert_and_the_run_is_unchanged(name):
    assert_quiet(grading.load(name, PATHS[0]))


@pytest.mark.parametrize("name", grading.HEALTHY)
def test_the_healthy_corpus_gets_no_alert(name):
    grading.assert_silent(grading.load(name), audit_steps=[1])


def train(model, loss_of, audit_steps, steps=3, rate=1e-3):
    """Return the alerts, and the notices of what was not checked."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with amp_guard.check(max_dumps=0, audit_steps=audit_steps) as guard:
            for _ in range(steps):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = loss_of()
                loss.backward()
                optimizer.step()
    return guard.alerts, [str(w.message) for w in said if w.category is amp_guard.GuardWarning]


def architectures():
    pytest.importorskip("transformers")
    from tests.corpus.architectures import ARCHITECTURES

    return ARCHITECTURES


def audit_architecture(name, reentrant):
    architecture = architectures()[name]
    model = architecture.build()
    if reentrant is not None and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return train(model, lambda: model(**architecture.batch()).loss, [1], 2)


def styles():
    """Each architecture in one style, or with AMP_GUARD_ARCHITECTURES=all in every one."""
    every = os.environ.get("AMP_GUARD_ARCHITECTURES") == "all"
    # With no guard too, WavLM's reentrant backward never ends. Mixtral's has a test of its own.
    broken = [("wavlm", True), ("mixtral", True)]
    return [
        (name, reentrant)
        for number, name in enumerate(architectures())
        for turn, reentrant in enumerate([None, False, True])
        if (every or turn == number % 3) and (name, reentrant) not in broken
    ]


@pytest.mark.parametrize(("name", "reentrant"), styles())
def test_an_architecture_of_transformers_gets_no_alert(name, reentrant):
    assert audit_architecture(name, reentrant) == ([], [])


def test_a_router_loss_that_a_reentrant_checkpoint_cuts_off_is_named():
    (alert,), _ = audit_architecture("mixtral", True)
    assert alert.harmed_names[0].endswith("gate.weight")
    assert "use_reentrant=False" in alert.advice[0]


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_inductor_gets_no_alert_and_its_dropout_gets_a_notice(dropout):
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 4)
    model = torch.compile(nn.Sequential(*layers))
    x, y = torch.randn(32, 16), torch.randint(4, (32,))
    alerts, notices = train(model, lambda: F.cross_entropy(model(x), y), [1, 59], 60, 1e-2)
    assert alerts == []
    assert any("draws random numbers" in each for each in notices) if dropout else not notices


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base, self.down, self.up = base, nn.Linear(inputs, 4), nn.Linear(4, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(F.dropout(x, 0.05)))


@pytest.mark.pretrained
def test_lora_on_distilgpt2_gets_no_alert_early_or_late(pretrained):
    transformers = pytest.importorskip("transformers")
    folder = pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False).train()
    for block in model.transformer.h:
        block.attn.c_attn = Adapted(block.attn.c_attn)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, losses = tokenizer("Quiet rivers carve blue stone.", return_tensors="pt").input_ids, []

    def loss_of():
        losses.append(loss := model(ids, labels=ids, use_cache=False).loss)
        return loss

    assert train(model, loss_of, [0, 19], 20, 5e-3) == ([], [])
    assert losses[-1] < losses[0] / 5


class HalfRight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid() / 2


half_right = HalfRight.apply


def test_a_function_that_is_called_by_an_alias_is_checked():
    class Swish(nn.Linear):
        def forward(self, x):
            return half_right(super().forward(x))

    model, x = Swish(8, 8), torch.randn(16, 8)
    (alert,), notices = train(model, lambda: model(x).float().square().mean(), [1])
    assert (alert.cause, alert.op, notices) == ("wrong_backward", "HalfRight", [])
    assert alert.line == Swish.forward.__code__.co_firstlineno + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, x, labels):
        hidden = HalfRight.apply(self.first(x))  # swish
        return {"loss": F.mse_loss(checkpoint(self.last, hidden, use_reentrant=False), labels)}


def rows():
    return [{"x": x, "labels": x[:1]} for x in torch.randn(24, 8)]


def under_lightning(told):
    pl = pytest.importorskip("lightning.pytorch")
    from tests.lightning_support import trainer

    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    guards = [amp_guard.NumericsGuard(audit_steps=[1], on_incident=told)] if told else []
    fitter = trainer(*guards, precision="bf16-mixed", accumulate_grad_batches=2)
    fitter.fit(module := Lit(), torch.utils.data.DataLoader(rows(), 4))
    return module


def under_transformers(told):
    transformers = pytest.importorskip("transformers")
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    arguments = transformers.TrainingArguments("out", bf16=True, **sizes, **quiet)
    guards = [amp_guard.NumericsGuardCallback(audit_steps=[1], on_incident=told)] if told else []
    transformers.Trainer(model := Net(), arguments, train_dataset=rows(), callbacks=guards).train()
    return model


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
@pytest.mark.parametrize("fit", [under_lightning, under_transformers])
def test_a_wrong_backward_is_named_under_a_trainer(fit):
    torch.manual_seed(0)
    plain, told = fit(None), []
    torch.manual_seed(0)
    assert_same(fit(told.append).state_dict(), plain.state_dict())
    (alert,) = told
    assert (alert.step, alert.cause, line_of(alert)) == (1, "wrong_backward", "swish")
    assert any(name.endswith("first.weight") for name in alert.harmed_names)


def discounted(value):
    with torch.no_grad():
        target = 0.999 * value.roll(1, 0)  # discounted
    return F.mse_loss(value, 1 + target.float())


def scanned(value):
    for _ in range(100):
        value = 0.999 * value  # scanned
    return value.float().square().mean()


def scaled_once(value):
    return (0.999 * value).float().square().mean()


@pytest.mark.parametrize("loss_of", [discounted, scanned, scaled_once])
def test_a_factor_that_rounds_to_one_is_named_where_it_compounds(loss_of):
    model = nn.Linear(4, 4)
    alerts, _ = train(model, lambda: loss_of(model(torch.randn(16, 4))), [1])
    expected = [] if loss_of is scaled_once else [("rounds_to_one", loss_of.__name__)]
    assert [(alert.cause, line_of(alert)) for alert in alerts] == expected


class Contrast(nn.Linear):
    """Its queue of negatives is a plain attribute, and not a buffer."""

    def __init__(self, write, rows):
        super().__init__(8, 8)
        self.write, self.queue = write, torch.zeros(rows, 8)
        self.queue[:16] = torch.randn(16, 8)

    def forward(self, x):
        queries, keys = super().forward(x).float(), 3 * x
        with torch.autocast("cpu", enabled=False):
            negatives = self.queue[:16]
            logits = queries @ (negatives if self.write == "too early" else negatives.clone()).T
        if self.write == "in place":
            self.queue[:16] = keys
        elif self.write == "rebound":
            self.queue = torch.cat([keys, self.queue[16:]])
        else:
            self.queue.data[:16] = keys
        return logits.logsumexp(1).mean()


@pytest.mark.parametrize("rows", [16, 2**17 + 1])
@pytest.mark.parametrize("write", ["in place", "rebound", "through .data", "too early"])
def test_a_queue_in_a_plain_attribute_is_replayed_as_the_step_found_it(write, rows):
    def run(audit_steps):
        torch.manual_seed(0)
        model = Contrast(write, rows)
        said = train(model, lambda: model(torch.randn(16, 8)), audit_steps)
        return [model.queue, *model.parameters()], *said

    state, alerts, notices = run([1])
    assert notices == []
    assert [alert.cause for alert in alerts] == ["overwritten_tensor"] * (write == "too early")
    assert_same(state, run([])[0])
