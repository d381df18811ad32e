"""A plugin takes outputs out of a graph, and builds them after each run."""

import pytest
import torch

import fxgraft
from fxgraft import testing

pytestmark = pytest.mark.usefixtures("no_codegen")
aten = torch.ops.aten


def program(x):
    return x.sin(), x.cos().exp(), x.exp()


def compiled(answer, **options):
    def replace_outputs(gm):
        outputs = gm.graph.output_node().args[0]
        return answer(outputs, [i for i, n in enumerate(outputs) if n.target is aten.exp.default])

    plugin = testing.plugin("late", replace_outputs=replace_outputs)
    return torch.compile(program, backend="fxgraft", options={"plugins": [plugin], **options})


def test_outputs_are_built_from_values_and_inputs_of_the_graph():
    built = []

    def build(*parts):
        built.append(parts)
        return [part.exp() for part in parts]

    def answer(outputs, found):
        return fxgraft.Outputs(found, [outputs[i].args[0] for i in found], build)

    x = torch.randn(5, requires_grad=True)
    with fxgraft.record() as report:
        results = [f(x) for f in (compiled(answer, on_error="raise"), program)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(sum(r).sum(), x) for r in results))
    assert len(built) == 1 and built[0][1] is x
    assert [(r.plugin, r.status) for r in report.remarks] == [("late", "applied")]


@pytest.mark.parametrize(
    "answer",
    [
        lambda outputs, found: fxgraft.Outputs([7], [], list),
        lambda outputs, found: fxgraft.Outputs(found, ["not a node"], list),
        lambda outputs, found: "yes",
    ],
)
def test_a_bad_answer_fails_the_plugin_and_not_the_compile(answer):
    x = torch.randn(5)
    with fxgraft.record() as report, pytest.warns(Warning, match="late"):
        torch.testing.assert_close(compiled(answer)(x), program(x))
    assert [(r.plugin, r.status) for r in report.remarks] == [("late", "failed")]


def test_too_few_built_outputs_are_a_clear_error():
    with pytest.raises(fxgraft.PluginError, match="'late' must build a list of 2 outputs"):
        compiled(lambda outputs, found: fxgraft.Outputs(found, [], list))(torch.randn(5))
