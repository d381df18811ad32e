"""One RMSNorm and one SwiGLU pattern, on Hugging Face models as they are published."""

import pytest
import torch
import transformers

import fxgraft
from fxgraft.testing import Host
from support.patterns import (
    PreGrad,
    fused_norm,
    fused_swiglu,
    matches,
    norm_calls,
    norm_example,
    rms_norm,
    serving,
    swiglu,
    swiglu_calls,
)

rules = fxgraft.PatternSet()


@rules.replace(rms_norm, example=norm_example)
def norm_kernel(x, weight, eps):
    return fused_norm(x, weight, eps)


@rules.replace(swiglu, example=lambda: (torch.empty(2, 8), torch.empty(2, 8)))
def swiglu_kernel(gate, up):
    return fused_swiglu(gate, up)


NORMS_PER_LAYER = {"Llama": 2, "Qwen3": 4, "Phi3": 2, "Olmo2": 4, "Gemma": 2}


def build(family, dtype=torch.float32, layers=1):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        hidden_activation="silu",
        hidden_act="silu",
        pad_token_id=0,
        use_cache=False,
    )
    return getattr(transformers, f"{family}ForCausalLM")(config).to(dtype)


def step(model, run, training):
    ids = torch.arange(1, 22).view(3, 7)
    model.train(training).zero_grad()
    with torch.set_grad_enabled(training):
        logits = run(ids).logits
    if training:
        logits.float().square().sum().backward()
    return logits, [p.grad for p in model.parameters()]


def assert_same_step(model, compiled, training):
    expected = step(model, model, training)
    norm_calls.clear(), swiglu_calls.clear()
    tolerance = 5e-2 if model.dtype is torch.bfloat16 else 1e-4
    found = step(model, compiled, training)
    torch.testing.assert_close(found, expected, atol=tolerance * 4, rtol=tolerance)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", pytest.param("Qwen3", marks=pytest.mark.thorough)])
def test_every_site_matches_in_all_eight_combinations(family, dtype, training, dynamic):
    model, backend = build(family, dtype), PreGrad(rules)
    assert_same_step(model, backend.compile(model, dynamic=dynamic), training)
    assert (len(norm_calls), len(swiglu_calls)) == (NORMS_PER_LAYER[family] + 1, 1)
    assert {call[0].dtype for call in norm_calls} == {dtype}
    assert [remark.status for remark in backend.remarks] == ["applied"] * 2


@pytest.mark.parametrize("family", ["Phi3", "Olmo2", "Gemma"])
def test_families_that_spell_them_otherwise_match_too(family):
    model, backend = build(family, torch.bfloat16), PreGrad(rules)
    assert_same_step(model, backend.compile(model), training=True)
    assert (len(norm_calls), len(swiglu_calls)) == (NORMS_PER_LAYER[family] + 1, 1)


@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_checkpointed_llama_matches_inside_its_layers():
    model = build("Llama")
    host = Host(serving(rules), options={"require_patterns": "rms_norm,swiglu"})
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # its hook would break the graph
    assert_same_step(model, host.compile(model, fullgraph=True), training=True)
    assert (matches(host.remarks, "rms_norm"), matches(host.remarks, "swiglu")) == (3, 1)
    assert all("modeling_llama.py" in remark.source for remark in host.remarks)


@pytest.mark.thorough
def test_llamas_layers_train_through_inductor_with_dynamic_shapes():
    layer = build("Llama").model.layers[0]
    model = torch.nn.Sequential(layer.input_layernorm, layer.mlp)
    options = {"plugins": [serving(rules)]}
    compiled = torch.compile(model, backend="fxgraft", options=options, dynamic=True)
    x, weights = torch.randn(3, 7, 32), list(model.parameters())
    with fxgraft.record() as report:
        found, expected = (torch.autograd.grad(f(x).sum(), weights) for f in (compiled, model))
    torch.testing.assert_close(found, expected)
    # Dynamo captures twice here, since the op makes a constant of eps.
    assert [r.data["matches"] for r in report.remarks if r.plugin == "acme"] == [1, 1]
