"""What the generated code allocates decides, whatever the model expected."""

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from fxgraft.graph import Editor
from fxgraft.measure import MIB, peak_memory
from fxgraft.testing import plugin
from support.budgets import budgeted, figures, measured
from support.losses import assert_same


def tanhs(x, *weights):
    for weight in weights:
        x = (x @ weight).tanh()
    return x.mean()


def given():
    return torch.randn(4096, 64), *((torch.randn(64, 64) / 8).requires_grad_() for _ in range(6))


def training(fn, x, *weights):
    return (loss := fn(x, *weights)), torch.autograd.grad(loss, weights)


@pytest.mark.gpu
def test_the_figures_are_those_of_the_code():
    inputs, plain = given(), torch.compile(tanhs)
    *_, inductor = measured(lambda: training(plain, *inputs))
    compiled = budgeted(tanhs, "80%")
    _, remarks, peak = measured(lambda: training(compiled, *inputs))
    assert figures(remarks, "peak_bytes") == [pytest.approx(peak, abs=2048)]
    assert figures(remarks, "inductor_bytes") == [pytest.approx(inductor, abs=2048)]
    assert peak <= 0.8 * inductor


def test_a_plan_that_the_code_exceeds_is_made_again():
    """A pass after the plan, as Inductor's padding of matmuls is, holds a further tensor."""
    compiles = []

    def hoard(gm, ctx):
        if ctx.phase == "backward":
            compiles.append(gm)
            graph, mm = gm.graph, torch.ops.aten.mm.default
            editor, output = Editor(graph), graph.output_node()
            gradient = output.all_input_nodes[0]
            with editor.before(graph.find_nodes(op="call_function", target=mm)[0]):
                zeros = editor.call(mm, *(editor.full((n, 64), 0, gradient) for n in (4096, 64)))
            with editor.before(output):
                square = editor.call(mm, editor.permute(zeros, (1, 0)), zeros)
                total = editor.call(torch.ops.aten.sub.Tensor, gradient, square)
            output.replace_input_with(gradient, total)

    inputs, budget = given(), int(6.5 * MIB)
    compiled = budgeted(tanhs, budget, plugins=[plugin("hoard", fxgraft.Pass("hoard", hoard))])
    actual, remarks, peak = measured(lambda: training(compiled, *inputs))
    assert_same(actual, training(tanhs, *inputs))
    assert peak <= budget and len(compiles) == 2 and not figures(remarks, "needed_bytes")
    assert len(figures(remarks, "peak_bytes")) == 1
    assert [r.phase for r in remarks if (r.plugin, r.status) == ("hoard", "applied")] == [
        "backward"
    ]


@pytest.mark.gpu
def test_a_librarys_workspace_is_counted():
    def loss(x, weight):
        return F.conv3d(F.conv3d(x, weight).relu(), weight).square().mean()

    inputs = torch.randn(2, 16, 24, 24, 24), torch.randn(16, 16, 3, 3, 3, requires_grad=True)
    compiled = budgeted(loss, "min")
    _, remarks, peak = measured(lambda: training(compiled, *inputs))
    assert peak <= figures(remarks, "peak_bytes")[0] <= 1.05 * peak


@pytest.mark.parametrize("peak", ["1GiB", "80%"])
def test_a_retained_graph_gives_its_gradients_twice(peak):
    (x, *weights), compiled = given(), budgeted(tanhs, peak)
    expected = training(tanhs, x, *weights)[1]
    training(compiled, x, *weights)
    loss = compiled(x, *weights)
    for retain in (True, True, False):
        assert_same(torch.autograd.grad(loss, weights, retain_graph=retain), expected)


def test_the_graphs_of_one_step_are_added_up():
    def broken(x, *weights):
        hidden = (x @ weights[0]).tanh() @ weights[1]
        torch._dynamo.graph_break()
        return tanhs(hidden, *weights[2:])

    inputs, compiled = given(), budgeted(broken, "5MiB")
    actual, remarks, peak = measured(lambda: training(compiled, *inputs))
    assert_same(actual, training(broken, *inputs))
    assert peak <= 5 * MIB and not figures(remarks, "needed_bytes")


def test_a_budget_that_inductor_meets_changes_nothing():
    inputs, plain, compiled = given(), torch.compile(tanhs), budgeted(tanhs, "1GiB")
    _, remarks, peak = measured(lambda: training(compiled, *inputs))
    training(plain, *inputs)
    assert peak == peak_memory(lambda: training(plain, *inputs))
    assert figures(remarks, "recomputed") == [0] and "fences" not in str(remarks)


@pytest.mark.seam
def test_the_generated_code_is_read_on_this_torch():
    weight = torch.randn(64, 64, requires_grad=True)
    with fxgraft.record() as report:
        budgeted(lambda x: (x @ weight).tanh().sum(), "min")(torch.randn(999, 64))
    assert "for a peak of" in str(report) and "estimated" not in str(report)
