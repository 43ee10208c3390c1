"""Architectures of transformers, shrunk to a few narrow layers and built without a download."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

VOCABULARY, WIDTH, LAYERS, CLASSES = 32, 16, 3, 3
# Each of these is set wherever a config has a field of that name, or an alias for one.
SMALL = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "hidden_size": WIDTH,
    "embedding_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "encoder_layers": LAYERS,
    "decoder_layers": 1,
    "num_decoder_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "decoder_attention_heads": 2,
    "head_dim": 8,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "ffn_dim": 32,
    "d_ff": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "state_size": 4,
    "image_size": 16,
    "patch_size": 4,
    "layerdrop": 0.0,  # a dropped layer would not run on every step
}


def tokens():
    ids = torch.randint(3, VOCABULARY, (2, 6))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.randint(CLASSES, (2,))}


def waves():
    return {"input_values": torch.randn(2, 200), "labels": torch.randint(3, VOCABULARY, (2, 3))}


def spectrograms():
    return {"input_values": torch.randn(2, 16, 8), "labels": torch.randint(CLASSES, (2,))}


def dictation():
    return {"input_features": torch.randn(2, 8, 16), "labels": torch.randint(3, VOCABULARY, (2, 4))}


@dataclass(frozen=True)
class Architecture:
    """`middle` names a module in mid-model that runs once a step and returns one tensor."""

    model_type: str
    head: str
    batch: Callable[[], dict[str, torch.Tensor]]
    middle: str
    settings: dict = field(default_factory=dict)

    def build(self):
        """Return a seeded model in training mode. `model(**self.batch()).loss` is its loss."""
        config_class = transformers.CONFIG_MAPPING[self.model_type]
        fields = config_class().to_dict()
        named = {config_class.attribute_map.get(name, name): size for name, size in SMALL.items()}
        small = {name: size for name, size in named.items() if name in fields}
        config = config_class(**small | self.settings, num_labels=CLASSES)
        torch.manual_seed(0)
        return getattr(transformers, self.head).from_config(config).train()


def family(head, batch):
    return lambda name, middle, **settings: Architecture(name, head, batch, middle, settings)


causal = family("AutoModelForCausalLM", tokens)
masked = family("AutoModelForMaskedLM", tokens)
seq2seq = family("AutoModelForSeq2SeqLM", tokens)
vision = family("AutoModelForImageClassification", images)
ctc = family("AutoModelForCTC", waves)
tagger = family("AutoModelForAudioClassification", spectrograms)
speech = family("AutoModelForSpeechSeq2Seq", dictation)

STAGES = {"hidden_sizes": [8, 8, 16], "depths": [1, 1, 1]}
WAVE_ENCODER = {
    "conv_dim": [8, 8],
    "conv_kernel": [10, 4],
    "conv_stride": [5, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,  # drawn from NumPy's generator, which `build` does not seed
}

FAMILIES = {
    "causal": [
        causal("gpt2", "transformer.h.1.mlp.c_fc"),
        causal("llama", "model.layers.1.self_attn.v_proj"),
        causal("mistral", "model.layers.1.mlp.gate_proj", sliding_window=4),
        causal("qwen3", "model.layers.1.self_attn.q_norm"),
        causal("gemma2", "model.layers.1.mlp"),
        causal("phi3", "model.layers.1.self_attn.qkv_proj"),
        causal("gpt_neox", "gpt_neox.layers.1.attention.dense"),
        causal("opt", "model.decoder.layers.1.fc1", word_embed_proj_dim=WIDTH),
        causal("bloom", "transformer.h.1.mlp.gelu_impl"),
        causal("falcon", "transformer.h.1.mlp.dense_h_to_4h", ffn_hidden_size=32),
    ],
    "masked": [
        masked("bert", "bert.encoder.layer.1.intermediate"),
        masked("roberta", "roberta.encoder.layer.1.attention.self.key"),
        masked("distilbert", "distilbert.transformer.layer.1.ffn.lin1", hidden_dim=32),
        masked("electra", "electra.encoder.layer.1.output.LayerNorm"),
        masked("deberta-v2", "deberta.encoder.layer.1.output.dense", relative_attention=True),
        masked("modernbert", "model.layers.1.mlp.Wi", cls_token_id=1, sep_token_id=2),
        masked("mpnet", "mpnet.encoder.layer.1.attention.attn.v"),
    ],
    "seq2seq": [
        seq2seq("t5", "encoder.block.1.layer.1.DenseReluDense.wi", decoder_start_token_id=0),
        seq2seq("mt5", "decoder.block.0.layer.1.EncDecAttention.k"),
        seq2seq("bart", "model.encoder.layers.1.fc1"),
        seq2seq("pegasus", "model.decoder.layers.0.encoder_attn.q_proj"),
        seq2seq("marian", "model.encoder.layers.1.self_attn.out_proj", decoder_vocab_size=32),
    ],
    "mixture of experts": [
        causal("mixtral", "model.layers.1.mlp.experts", output_router_logits=True),
        causal("qwen2_moe", "model.layers.1.mlp.shared_expert"),
        causal("qwen3_moe", "model.layers.1.mlp.experts"),
        causal("olmoe", "model.layers.1.post_attention_layernorm"),
        causal("granitemoe", "model.layers.1.self_attn.o_proj"),
        causal("gpt_oss", "model.layers.1.mlp.experts"),
    ],
    "state space": [
        causal("mamba", "backbone.layers.1.mixer.x_proj"),
        causal("mamba2", "backbone.layers.1.mixer.in_proj", num_heads=4, n_groups=1, chunk_size=4),
        causal("falcon_mamba", "backbone.layers.1.mixer"),
        causal(
            "jamba",
            "model.layers.1.mamba.in_proj",
            attn_layer_period=3,
            attn_layer_offset=2,
        ),
        causal("rwkv", "rwkv.blocks.1.attention.value", attention_hidden_size=WIDTH),
    ],
    "vision": [
        vision("vit", "vit.layers.1.mlp.fc1"),
        vision("dinov2", "dinov2.encoder.layer.1.layer_scale1"),
        vision(
            "swin",
            "swin.encoder.layers.0.blocks.1.layernorm_after",
            embed_dim=8,
            depths=[2, 1],
            num_heads=[2, 2],
            window_size=2,
        ),
        vision("resnet", "resnet.encoder.stages.1.layers.0.layer.1.convolution", **STAGES),
        vision("convnext", "convnext.encoder.stages.1.layers.0.dwconv", num_stages=3, **STAGES),
        vision(
            "poolformer", "poolformer.encoder.block.1.0.pooling", num_encoder_blocks=3, **STAGES
        ),
    ],
    "audio": [
        ctc("wav2vec2", "wav2vec2.encoder.layers.1.feed_forward", **WAVE_ENCODER),
        ctc("hubert", "hubert.encoder.layers.1.attention.v_proj", **WAVE_ENCODER),
        ctc("wavlm", "wavlm.encoder.layers.1.feed_forward.output_dense", **WAVE_ENCODER),
        tagger(
            "audio-spectrogram-transformer",
            "audio_spectrogram_transformer.layers.1.layernorm_after",
            max_length=16,
            num_mel_bins=8,
            frequency_stride=4,
            time_stride=4,
        ),
        speech("whisper", "model.encoder.layers.1.fc2", num_mel_bins=8, max_source_positions=8),
    ],
}
ARCHITECTURES = {each.model_type: each for members in FAMILIES.values() for each in members}
