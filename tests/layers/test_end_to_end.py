"""Through ``torch.compile``: less to compile, gradients that come early, and the caches."""

import copy
import gc
import json
import textwrap
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fxgraft
from cases.real_models import MODELS, VOCAB
from fxgraft.cli.main import main
from fxgraft.measure import MIB, peak_memory
from fxgraft.testing import Host
from support.budgets import assert_fits_or_says_what_it_needs, budgeted, figures, measured
from support.layers import WIDTH, Layer, Stack, counts, declined
from support.losses import assert_same

ON = {"enable": ["layers"], "on_error": "raise"}


def linears():
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
    return model, torch.compile(model, backend="fxgraft", options=ON), torch.randn(64, 1024)


@pytest.mark.gpu
def test_a_second_microbatch_holds_no_second_set_of_gradients():
    model, compiled, x = linears()
    compiled(x).sum().backward()
    assert peak_memory(lambda: compiled(x).sum().backward()) <= 16 * MIB
    expected = torch.autograd.grad(2 * model(x).sum(), [*model.parameters()])
    assert_same([parameter.grad for parameter in model.parameters()], list(expected), 1e-4)


@pytest.mark.gpu
def test_an_optimizer_in_hooks_sees_each_gradient_as_it_comes():
    def descend(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.01)
        parameter.grad = None

    model, compiled, x = linears()
    twin = copy.deepcopy(model)
    for parameter in (*model.parameters(), *twin.parameters()):
        parameter.register_post_accumulate_grad_hook(descend)
    compiled(x).sum().backward()
    assert peak_memory(lambda: compiled(x).sum().backward()) <= 16 * MIB
    for _ in range(2):
        twin(x).sum().backward()
    assert_same([*model.parameters()], [*twin.parameters()], 1e-4)


def test_a_warm_start_hits_the_cache_for_each_piece(graph_caches):
    def run():
        torch.compiler.reset()
        counters.clear()
        torch.compile(model, backend="fxgraft", options=ON)(x).sum().backward()
        return [counters["aot_autograd"][f"autograd_cache_{what}"] for what in ("hit", "miss")]

    scale = float(torch.seed() % 10_000)
    model = Stack([Layer(lambda self, x: self.linear(x) * scale) for _ in range(5)])
    x = torch.randn(4, WIDTH)
    assert [run(), run()] == [[0, 2], [2, 0]]


def test_layers_do_not_each_save_what_they_make_of_one_mask():
    def masked(self, x, mask):
        bias = torch.where(mask, 0.0, -1e9)
        return self.linear(nn.functional.scaled_dot_product_attention(x, x, x, bias))

    def body(model, x):
        mask = (x[0, 0, :, :1] > x[0, 0, :, 1]) | torch.eye(x.shape[2], dtype=torch.bool)
        for layer in model.layers:
            x = layer(x, mask)
        return x.square().mean()

    def peak(**how):
        torch.compiler.reset()
        compiled = torch.compile(model, **how)
        return measured(lambda: torch.autograd.grad(compiled(x), [*model.parameters()]))[2]

    model, x = Stack([Layer(masked) for _ in range(6)], body), torch.randn(1, 1, 512, WIDTH)
    assert peak(backend="fxgraft", options=ON) <= peak() + 1.1 * 512 * 512  # the mask itself


def blocks(count=6):
    def block():
        return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def body(model, x):
        for layer in model.layers:
            x = x + layer(x)
        return x.square().mean()

    return Stack([block() for _ in range(count)], body)


@pytest.mark.gpu
def test_a_budget_holds_for_all_the_pieces_together_as_the_batch_grows():
    model, budget, cuts = blocks(), 10 * MIB, []
    compiled = budgeted(model, budget, dynamic=True)
    for rows in (1500, 3000):
        x = torch.randn(rows, 32)

        def step(call=compiled, x=x):
            return (loss := call(x)), torch.autograd.grad(loss, [*model.parameters()])

        actual, remarks, peak = measured(step)
        assert_same(actual, step(model), 1e-4)
        assert_fits_or_says_what_it_needs(peak, budget, remarks)
        assert peak <= figures(remarks, "peak_bytes")[0] <= min(1.25 * peak, budget)
        cuts += counts(remarks)
    assert cuts == [(7, 4)] * 3  # the last has parts in its layers


def test_thin_layers_are_planned_as_one_graph():
    """Each piece would save its input, and that is all that such a layer saves."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(9)))
    loss, x = lambda: model(x).mean(), torch.randn(4096, 64)
    compiled = budgeted(loss, 7 * MIB)
    _, remarks, peak = measured(lambda: torch.autograd.grad(compiled(), [*model.parameters()]))
    assert peak <= 7 * MIB and not counts(remarks) and "save its inputs" in declined(remarks)


@pytest.mark.thorough
def test_nested_regions_raise_no_false_alarm():
    region = torch.compiler.nested_compile_region(lambda layer, x: x + layer(x))

    def loss(x):
        for layer in model.layers:
            x = region(layer, x)
        return x.square().mean()

    model, x = blocks(4), torch.randn(2048, 32)
    compiled = budgeted(loss, "80%")
    _, remarks, peak = measured(lambda: torch.autograd.grad(compiled(x), [*model.parameters()]))
    [budget] = figures(remarks, "budget_bytes")
    assert peak <= budget and not figures(remarks, "needed_bytes")


def test_explain_shows_a_shared_piece_once(tmp_path, capsys):
    script = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(6)))
        compiled = torch.compile(model, backend="fxgraft", options={"enable": ["layers"]})
        compiled(torch.ones(4, 8)).sum().backward()
    """
    (path := tmp_path / "train.py").write_text(textwrap.dedent(script))
    assert main(["explain", "--json", str(tmp_path / "report.json"), str(path)]) == 0
    whole, *pieces = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert len(pieces) == 2 and capsys.readouterr().out.count("runs 5 times: for 1, 2, ..., 5") == 1
    assert whole["peak"]["curve"]["peak_bytes"] >= 6 * 8 * 8 * 4


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name != "llama")) for name in MODELS],
)
def test_a_published_architecture_matches_eager(name):
    def outcome(model, call):
        output = call(**batch)
        (output.loss * -2.5).backward()
        return output.loss, output.logits, [p.grad for p in model.parameters()], [*model.buffers()]

    build, make_batch = MODELS[name]
    model, batch = build(layers=4).train(), make_batch(3, 14)
    host = Host(options={"only": None, "chunking.chunk_bytes": 8 * VOCAB * 4} | ON)
    twin = copy.deepcopy(model)
    with fxgraft.record():
        actual = outcome(twin, host.compile(twin))
    torch.testing.assert_close(actual, outcome(model, model), rtol=2e-4, atol=2e-4)
    [(pieces, distinct)] = counts(host.remarks)
    assert distinct < pieces


def test_a_budget_keeps_no_input_of_the_first_call():
    model, x = blocks(3), torch.randn(512, 32)
    compiled, reference = budgeted(model, "60%"), weakref.ref(x.untyped_storage())
    compiled(x).backward()
    del x
    gc.collect()
    assert reference() is None
