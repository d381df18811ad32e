"""Small configurations of published architectures, with batches that make them return a loss."""

import torch
import transformers as hf

VOCAB = 520
_DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def _tokens(batch, length):
    ids = torch.randint(3, VOCAB, (batch, length))
    labels = ids.clone()
    labels[0, :3] = -100
    return {"input_ids": ids, "labels": labels}


def _images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(10, (batch,))}


def _audio(batch, length):
    return {"input_features": torch.randn(batch, 8, 24), "labels": _tokens(batch, length)["labels"]}


def _gpt2(layers=1):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_embd": 32, "n_layer": layers, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=VOCAB, use_cache=False, **sizes, **no_dropout)
    )
    model.loss_type = "ForCausalLM"
    return model


def _t5(layers=1):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": layers, "num_heads": 4}
    config = hf.T5Config(
        vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes
    )
    return hf.T5ForConditionalGeneration(config)


def _whisper(layers=1):
    config = hf.WhisperConfig(
        vocab_size=VOCAB,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=12,
        use_cache=False,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), layers),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
    )
    return hf.WhisperForConditionalGeneration(config)


def _mixtral(layers=1):
    config = hf.MixtralConfig(
        num_local_experts=4, num_experts_per_tok=2, num_hidden_layers=layers, **_DECODER
    )
    return hf.MixtralForCausalLM(config)


def _vit(layers=1):
    config = hf.ViTConfig(
        image_size=16, patch_size=4, num_labels=10, num_hidden_layers=layers, **_ENCODER
    )
    return hf.ViTForImageClassification(config)


def _resnet(layers=1):
    config = hf.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[layers] * 2,
        layer_type="basic",
        num_labels=10,
    )
    return hf.ResNetForImageClassification(config)


MODELS = {
    "llama": (
        lambda layers=1: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **_DECODER)),
        _tokens,
    ),
    "qwen": (
        lambda layers=1: hf.Qwen3ForCausalLM(hf.Qwen3Config(num_hidden_layers=layers, **_DECODER)),
        _tokens,
    ),
    "gemma": (
        lambda layers=1: hf.Gemma2ForCausalLM(
            hf.Gemma2Config(num_hidden_layers=layers, **_DECODER)
        ),
        _tokens,
    ),
    "gpt2": (_gpt2, _tokens),
    "bert": (
        lambda layers=1: hf.BertForMaskedLM(
            hf.BertConfig(vocab_size=VOCAB, num_hidden_layers=layers, **_ENCODER)
        ),
        _tokens,
    ),
    "t5": (_t5, _tokens),
    "mixtral": (_mixtral, _tokens),
    "vit": (_vit, _images),
    "resnet": (_resnet, _images),
    "whisper": (_whisper, _audio),
}
"""For each name: a maker of the model, by its layers, and of a batch, by size and length."""
WITHOUT_VOCABULARY = {"vit", "resnet"}
