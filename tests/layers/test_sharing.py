"""Two pieces share code only if all that decides their results is equal."""

import pytest
import torch
from torch import nn

import fxgraft
from fxgraft.graph import Editor
from fxgraft.testing import plugin
from support.layers import WIDTH, Layer, Stack, check, counts, in_order

aten = torch.ops.aten


def scaled(self, x):
    return x + self.linear(x).tanh() * self.scale


def windowed(self, x):
    return x + self.linear(x)[:, : self.window].sum(1, keepdim=True).tanh()


def frozen():
    layers = [Layer() for _ in range(4)]
    layers[2].linear.weight.requires_grad_(False)
    return layers


def transposed():
    layers = [Layer() for _ in range(4)]
    layers[1].linear.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 4)
    return layers


def tied_inside():
    layers = [Layer(lambda self, x: self.other(self.linear(x).tanh())) for _ in range(4)]
    for layer in layers:
        layer.other = nn.Linear(WIDTH, WIDTH)
    layers[3].other.weight = layers[3].linear.weight
    return layers


def tied_across():
    layers = [Layer() for _ in range(4)]
    layers[3].linear.weight = layers[1].linear.weight
    return layers


def one_in_eval():
    layers = [Layer(lambda self, x: self.drop(self.linear(x)), drop=nn.Dropout()) for _ in range(4)]
    layers[1].eval()
    return layers


DIFFERENCES = {
    "none": (lambda: [Layer() for _ in range(4)], 0),
    "a float": (lambda: [Layer(scaled, scale=s) for s in (0.5, 0.5, 0.25, 0.5)], 1),
    "a number's type": (lambda: [Layer(scaled, scale=s) for s in (1, 1, 1.0, 1)], 1),
    "a window": (lambda: [Layer(windowed, window=w) for w in (2, 4, 2, 2)], 1),
    "a frozen weight": (frozen, 1),
    "a weight's strides": (transposed, 1),
    "a weight tied in a layer": (tied_inside, 1),
    "a weight tied across layers": (tied_across, 0),
    "eval mode": (one_in_eval, 1),
}


def wrapped(model, x):
    x = x * 2
    for layer in model.layers:
        x = layer(x)
    return x * 3


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_layer_that_differs_has_its_own_code(name):
    build, others = DIFFERENCES[name]
    assert counts(check(Stack(build(), wrapped))) == [(6, 3 + others)]


def test_floats_that_dynamo_passes_in_are_each_layers_own():
    model = Stack([Layer(scaled, scale=s) for s in (0.5, 0.75, 0.25, 1.5)], wrapped)
    assert counts(check(model, rows=(4, 6), dynamic=True)) == [(6, 3)]


def test_a_float_that_must_be_constant_parts_the_layers_that_differ_in_it():
    def leaky(self, x):
        return torch.nn.functional.hardtanh(self.linear(x), -self.scale, self.scale)

    model = Stack([Layer(leaky, scale=s) for s in (0.5, 0.25, 0.5, 0.5)], wrapped)
    assert counts(check(model, rows=(4, 6), dynamic=True)) == [(6, 4)]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_pass_that_edits_one_layer_changes_only_that_one(phase):
    seen = []

    def look(gm, ctx):
        products = (n for n in gm.graph.nodes if n.target in (aten.addmm.default, aten.mm.default))
        for node in products if ctx.phase == phase else ():
            if ctx.module_path(node).startswith("layers.2"):
                editor = fxgraft.graph.Editor(gm.graph)
                with editor.before(node.next, like=node):
                    noted = editor.call(torch.ops.layers_test.note.default, node)
                node.replace_all_uses_with(noted, lambda user: user is not noted)  # noqa: B023
                return

    @torch.library.custom_op("layers_test::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        seen.append(x)
        return x.clone()

    note.register_fake(torch.empty_like)
    model = Stack([Layer() for _ in range(4)], wrapped)
    remarks = check(model, plugin("one", fxgraft.Pass("one", look)), rows=(4,))
    assert len(seen) == 1 and counts(remarks) == [(6, 6)]


def test_a_pass_that_treats_all_layers_alike_runs_once_for_them():
    phases = []
    counter = plugin("count", fxgraft.Pass("count", lambda gm, ctx: phases.append(ctx.phase)))
    remarks = check(Stack([Layer() for _ in range(4)], wrapped), counter)
    assert phases.count("forward") == 3
    [shared] = [remark.data["modules"] for remark in remarks if "modules" in remark.data]
    assert shared == [f"layers.{index}" for index in range(4)]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_gradients_cross_a_cut_at_values_that_a_pre_grad_pass_has_made(dtype):
    def body(model, x):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return in_order(model, x)

    def swap(gm, ctx):
        editor = Editor(gm.graph)
        for node in gm.graph.find_nodes(op="call_function", target=aten.add.Tensor):
            with editor.before(node):
                node.replace_all_uses_with(editor.call(aten.add.Tensor, *node.args[::-1]))
            gm.graph.erase_node(node)

    swapper = plugin("swap", fxgraft.Pass("swap", swap, "pre_grad"))
    remarks = check(Stack([Layer() for _ in range(4)], body), swapper, tolerance=0.05)
    assert counts(remarks)[0][0] == 4
