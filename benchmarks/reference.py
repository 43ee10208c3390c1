"""The model and batch of the reference step: a small GPT-2 with AdamW, by default in float32."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

VOCABULARY = 4096


def reference_model(layers: int = 4, width: int = 256, heads: int = 4) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=heads,
        vocab_size=VOCABULARY,
        n_positions=128,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model.train()


def reference_batch(samples: int = 8, tokens: int = 128) -> dict[str, torch.Tensor]:
    """For `model(**batch).loss`."""
    ids = torch.randint(VOCABULARY, (samples, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}
