"""`audit_steps` under Lightning and Hugging Face's Trainer, and in a long-context Llama."""

import pytest
import torch
from torch.nn import functional as F

import amp_guard
from tests.audit.timed import Denoiser, samples
from tests.support import assert_same, line_of

pytestmark = pytest.mark.usefixtures("sandbox")
LENGTH = 1024


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning_is_audited_and_trains_as_it_did():
    pl = pytest.importorskip("lightning.pytorch")
    from tests.lightning_support import loader, trainer

    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Denoiser()

        def training_step(self, batch):
            loss = F.mse_loss(self.net(*batch), batch[0])
            self.log("total", loss, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(*callbacks):
        torch.manual_seed(0)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        module, fitter = Lit(), trainer(*callbacks, precision="bf16-mixed", **options)
        fitter.fit(module, loader(samples(6)))
        return module.state_dict(), fitter.callback_metrics["total"], torch.get_rng_state()

    told = []
    assert_same(fit(amp_guard.NumericsGuard(audit_steps=[1], on_incident=told.append)), fit())
    (alert,) = told
    assert (alert.step, alert.module, line_of(alert)) == (1, "net.clock", "angles")


def llama(planted):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=1, max_position_embeddings=LENGTH, use_cache=False
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    if planted:
        model.model.rotary_emb = planted(model.model.rotary_emb.inv_freq)
    return model


class ByMatmul(torch.nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.register_buffer("rates", rates[None, None], persistent=False)

    def angles(self, positions):
        return positions[..., None].float() @ self.rates  # rotary

    def forward(self, x, position_ids):
        angles = self.angles(position_ids).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class FilledBefore(ByMatmul):
    def __init__(self, rates):
        super().__init__(rates)
        positions = torch.arange(LENGTH, dtype=torch.bfloat16)
        self.register_buffer("table", torch.outer(positions, rates.bfloat16()), persistent=False)

    def angles(self, positions):
        return self.table[positions]  # rotary


def fine_tune(model, *callbacks):
    transformers = pytest.importorskip("transformers")
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, max_steps=2, bf16=True, **quiet
    )
    ids = torch.randint(32, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks)).train()
    return model.state_dict(), torch.get_rng_state()


def audited(model):
    told = []
    callback = amp_guard.NumericsGuardCallback(audit_steps=[1], on_incident=told.append)
    return fine_tune(model, callback), told


@pytest.mark.parametrize("planted", [ByMatmul, FilledBefore])
def test_a_rotary_table_in_bfloat16_is_found_under_the_trainer(planted):
    result, (alert,) = audited(llama(planted))
    assert (alert.cause, alert.module) == ("collapsed_positions", "model.rotary_emb")
    assert line_of(alert) == "rotary"
    assert_same(result, fine_tune(llama(planted)))


def test_the_model_as_it_is_published_has_no_finding(caplog):
    assert audited(llama(None))[1] == []
    assert "amp_guard: step 1 was audited: 0 findings" in caplog.messages
