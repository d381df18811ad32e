"""Hugging Face models of several families, with random weights and a batch that gives a loss."""

import torch
import transformers as hf


def llama(layers=8, tokens=1024, width=256, vocab=8192):
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=4,
        vocab_size=vocab,
        use_cache=False,
    )
    ids = torch.randint(vocab, (4, tokens))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def gpt2(layers=4, tokens=256, width=128, vocab=2048):
    config = hf.GPT2Config(
        n_layer=layers, n_embd=width, n_head=4, vocab_size=vocab, bos_token_id=1, eos_token_id=2
    )
    config.update({"use_cache": False, "n_positions": tokens})
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
    ids = torch.randint(vocab, (8, tokens))
    return model, {"input_ids": ids, "labels": ids}


def t5(layers=3, tokens=256, width=128, vocab=2048):
    config = hf.T5Config(
        num_layers=layers, d_model=width, d_kv=width // 4, d_ff=4 * width, num_heads=4
    )
    config.update({"vocab_size": vocab, "use_cache": False, "decoder_start_token_id": 0})
    source, target = torch.randint(vocab, (2, 8, tokens))
    # T5 checks shifted labels with a host read, which would break the graph.
    batch = {"input_ids": source, "decoder_input_ids": target.roll(1, 1), "labels": target}
    return hf.T5ForConditionalGeneration(config), batch


def _images(count, size):
    return {"pixel_values": torch.randn(count, 3, size, size), "labels": torch.arange(count) % 10}


_CLASSES = {"num_labels": 10, "problem_type": "single_label_classification"}


def vit(layers=8, size=128, width=128):
    config = hf.ViTConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=4,
        image_size=size,
        patch_size=8,
        **_CLASSES,
    )
    return hf.ViTForImageClassification(config), _images(16, size)


def resnet(layers=3, size=128, width=64):
    widths = [width, 2 * width, 4 * width]
    config = hf.ResNetConfig(
        embedding_size=32, hidden_sizes=widths, depths=[layers] * 3, **_CLASSES
    )
    return hf.ResNetForImageClassification(config), _images(32, size)


def convnext(layers=3, size=128, width=32):
    widths = [width, 2 * width, 4 * width]
    config = hf.ConvNextConfig(num_stages=3, hidden_sizes=widths, depths=[layers] * 3, **_CLASSES)
    return hf.ConvNextForImageClassification(config), _images(16, size)


MODELS = {build.__name__: build for build in (llama, gpt2, t5, vit, resnet, convnext)}
