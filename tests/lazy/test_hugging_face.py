"""What transformers does with logits outside a training step."""

import copy

import pytest
import torch

import fxgraft
from support.lazy import OPTIONS, V

pytestmark = pytest.mark.usefixtures("no_codegen")


@pytest.fixture
def models():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=V, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    eager = GPT2LMHeadModel(config).eval()
    (ours := copy.deepcopy(eager)).compile(backend="fxgraft", options=OPTIONS)
    with fxgraft.record() as report:
        yield ours, eager
    assert any((r.plugin, r.status) == ("lazy", "applied") for r in report.remarks)


def test_generate(models):
    ids, outputs = torch.randint(1, V, (8, 5)), []
    for model in models:
        torch.manual_seed(0)
        settings = {"max_new_tokens": 3, "do_sample": True, "output_logits": True}
        found = model.generate(ids, return_dict_in_generate=True, use_cache=False, **settings)
        outputs.append((found.sequences, found.logits))
    torch.testing.assert_close(*outputs)


def test_trainers_evaluation(models, tmp_path):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(V, (16, 6))]
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], disable_tqdm=True)
    ours, eager = (Trainer(model, arguments).predict(data) for model in models)
    torch.testing.assert_close(ours.predictions, eager.predictions)
    assert ours.metrics["test_loss"] == pytest.approx(eager.metrics["test_loss"])
