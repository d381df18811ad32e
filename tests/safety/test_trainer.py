"""Under ``transformers.Trainer``, training follows eager's loss curve with the loss chunked."""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fxgraft
from cases.loss_heads import _llama
from support.losses import strategies
from support.pages import DOCS, blocks

STEPS, BATCH, MICROBATCHES = 30, 4, 2
LENGTH, VOCAB = 32, 520
IGNORED = -100
# The second microbatch of the third step.
UNLABELLED = 2 * MICROBATCHES + 1
SMOOTHING = {"label_smoothing_factor": 0.1}


@pytest.fixture
def train(tmp_path):
    """Train a model on rows of tokens, in their order, and return the loss of each step."""
    from transformers import Trainer, TrainingArguments

    def train_(model, rows, compute_loss_func=None, **settings):
        data = [{"input_ids": ids, "labels": labels} for ids, labels in zip(rows, labels_of(rows))]
        arguments = TrainingArguments(
            str(tmp_path),
            use_cpu=True,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=MICROBATCHES,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **{"learning_rate": 1e-2} | settings,
        )
        unlabelled = []

        class InOrder(Trainer):
            def _get_train_sampler(self, *args, **kwargs):
                return torch.utils.data.SequentialSampler(data)

            def training_step(self, model, inputs, *args, **kwargs):
                unlabelled.append(bool((inputs["labels"] == IGNORED).all()))
                return super().training_step(model, inputs, *args, **kwargs)

        trainer = InOrder(model, arguments, train_dataset=data, compute_loss_func=compute_loss_func)
        trainer.train()
        assert sum(unlabelled) == 1
        assert all(weight.isfinite().all() for weight in model.parameters())
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:STEPS]])

    return train_


def labels_of(rows):
    """Each row starts with a prompt that has no labels, and one whole microbatch has none."""
    labels = rows.clone()
    for index, row in enumerate(labels):
        row[: index % 11] = IGNORED
    labels[UNLABELLED * BATCH : (UNLABELLED + 1) * BATCH] = IGNORED
    return labels


def tiny():
    """A random model, and tokens of which some are much commoner than others."""
    torch.manual_seed(0)
    rows = (torch.rand(STEPS * MICROBATCHES * BATCH, LENGTH) ** 4 * VOCAB).long()
    return _llama(LENGTH, 16, VOCAB), rows


def compiled(model, rows, chunk_bytes="32KiB"):
    options = {"chunking.chunk_bytes": chunk_bytes, "on_error": "raise"}
    model.compile(backend="fxgraft", options=options)
    return model, rows


def assert_follows(ours, eager, rtol=1e-4):
    assert eager[-3:].mean() < eager[:3].mean() - 0.5
    torch.testing.assert_close(ours, eager, rtol=rtol, atol=0)


def test_a_model_compiled_in_place_follows_eager(train):
    with fxgraft.record() as report:
        ours = train(*compiled(*tiny()))
    assert strategies(report) == ["deferred scale"]
    assert_follows(ours, train(*tiny()))


def test_the_backend_named_in_the_arguments_follows_eager_in_bf16(train, monkeypatch):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "chunking.chunk_bytes=32KiB, on_error=raise")
    with fxgraft.record() as report:
        ours = train(*tiny(), bf16=True, torch_compile_backend="fxgraft")
    assert strategies(report) == ["deferred scale"]
    assert_follows(ours, train(*tiny(), bf16=True), rtol=5e-3)


@pytest.mark.thorough
def test_a_model_compiled_in_place_follows_eager_in_bf16(train):
    with fxgraft.record() as report:
        ours = train(*compiled(*tiny()), bf16=True)
    assert strategies(report) == ["deferred scale"]
    assert_follows(ours, train(*tiny(), bf16=True), rtol=5e-3)


def test_label_smoothing_still_shifts_the_labels_of_a_model_compiled_in_place(train):
    assert_follows(train(*compiled(*tiny()), **SMOOTHING), train(*tiny(), **SMOOTHING))


def test_label_smoothing_shifts_the_labels_under_the_named_backend_too(train, monkeypatch):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "on_error=raise")
    graphs = counters["stats"]["unique_graphs"]
    ours = train(*tiny(), torch_compile_backend="fxgraft", **SMOOTHING)
    assert counters["stats"]["unique_graphs"] > graphs
    assert_follows(ours, train(*tiny(), **SMOOTHING))


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def start(backend):
        AcceleratorState._reset_state(reset_partial_state=True)
        return Accelerator(cpu=True, dynamo_backend=backend)

    yield start
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_prepared_model_keeps_its_class_and_its_keys_under_fxgraft_alone(accelerator):
    model, ours = tiny()[0], accelerator("fxgraft")
    assert ours.prepare(model) is model is ours.unwrap_model(model)
    assert model._compiled_call_impl is not None
    model = tiny()[0]
    assert accelerator("inductor").prepare(model)._orig_mod is model
    assert model._compiled_call_impl is None


@pytest.mark.usefixtures("no_codegen")
def test_a_model_of_torchs_own_class_is_still_compiled(accelerator):
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
    expected, graphs = model(x), counters["stats"]["unique_graphs"]
    torch.testing.assert_close(accelerator("fxgraft").prepare(model)(x), expected)
    assert counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.thorough
def test_evaluation_and_checkpoints_under_the_named_backend_are_eagers(tmp_path):
    from transformers import Trainer, TrainingArguments

    def run(folder, **settings):
        model, rows = tiny()
        data = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in rows[:8]]
        settings |= {"use_cpu": True, "max_steps": 1, "report_to": [], "disable_tqdm": True}
        arguments = TrainingArguments(str(folder), **settings, **SMOOTHING)
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        saved = type(model).from_pretrained(folder / "checkpoint-1").state_dict()
        return before, trainer.evaluate()["eval_loss"], saved

    ours = run(tmp_path / "ours", torch_compile_backend="fxgraft")
    torch.testing.assert_close(ours, run(tmp_path / "eager"), rtol=1e-5, atol=1e-5)


@pytest.mark.thorough
def test_the_documented_smoothed_loss_is_trainers_and_is_chunked(train):
    scope = {}
    [example] = [b.code for b in blocks((DOCS / "options.md").read_text()) if "smoothed" in b.code]
    exec(example.partition("model.loss_function")[0], scope)
    model, rows = tiny()
    model.loss_function = scope["smoothed_loss"]
    with fxgraft.record() as report:
        ours = train(*compiled(model, rows))
    assert strategies(report) == ["deferred scale"]
    assert_follows(ours, train(*tiny(), **SMOOTHING))


@pytest.mark.thorough
@pytest.mark.parametrize("route", ["in place", "by name"])
def test_compute_loss_func_follows_eager(train, route):
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    if route == "in place":
        ours = train(*compiled(*tiny()), loss)
    else:
        ours = train(*tiny(), loss, torch_compile_backend="fxgraft")
    assert_follows(ours, train(*tiny()))


def english():
    """Some pages of prose that every Python carries."""
    return "\n".join(topics.values())


@pytest.mark.thorough
def test_distilgpt2_follows_eager(train, record_property):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    words = " ".join(english().split()[:20_000])
    count = STEPS * MICROBATCHES * BATCH * LENGTH
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = torch.tensor(tokenizer(words, truncation=True, max_length=count).input_ids)
    rows = rows.view(-1, LENGTH)

    def pretrained():
        # Compiled dropout draws other numbers than eager's, so the curves could not be compared.
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = AutoModelForCausalLM.from_pretrained(name, **no_dropout)
        model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
        return model, rows

    with fxgraft.record() as report:
        ours = train(*compiled(*pretrained(), chunk_bytes="8MiB"), learning_rate=1e-4)
    eager = train(*pretrained(), learning_rate=1e-4)
    record_property("largest difference", (ours - eager).abs().max().item())
    assert strategies(report) == ["deferred scale"]
    assert_follows(ours, eager)
