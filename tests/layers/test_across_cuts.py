"""What spans a cut keeps working, or the cut is left out with a reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fxgraft
from cases import slow_link
from fxgraft.testing import Host, plugin
from support.layers import WIDTH, Layer, Stack, check, counts, declined, in_order


def plain(count=4):
    return [Layer() for _ in range(count)]


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = model.layers[1](model.layers[0](x))
        with torch.autocast("cpu", enabled=False):
            x = model.layers[2](x.float())
        return model.layers[3](x)


def partly_without_grad(model, x):
    with torch.no_grad():
        teacher = model.layers[1](model.layers[0](x))
    return model.layers[3](model.layers[2](x)) * teacher


def detached_later(model, x):
    first = model.layers[0](x)
    second = model.layers[1](x)
    return model.layers[3](model.layers[2](second) + first.detach())


def checkpointed(model, x):
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


def with_skips(model, x):
    hidden, rows = [x], x.shape[0]
    for layer in model.layers:
        hidden.append(layer(hidden[-1]).view(rows * 2, -1).view(x.shape))
    return sum(hidden), hidden[2], hidden[1].T, rows + 1


def in_place(self, x):
    x += self.linear(x.clone()).tanh()
    return x


def counting(self, x):
    self.count += 1
    return self.norm(self.linear(x)) * self.count.clone()


def caching(self, x):
    self.cache[: x.shape[0]] += x.detach()
    return self.linear(x) + self.cache[: x.shape[0]].clone()


def sharing_a_buffer(model, x):
    for layer in model.layers:
        x = layer(x, model.layers[0].total)
    model.layers[0].total.mul_(2)
    return x


def attending(self, x):
    with sdpa_kernel(SDPBackend.MATH):
        x = F.scaled_dot_product_attention(*[x[None]] * 3)[0]
    return self.linear(x)


region = torch.compiler.nested_compile_region(lambda linear, x: linear(x).sin())


def each(body, **attributes):
    return [Layer(body, **{k: make() for k, make in attributes.items()}) for _ in range(4)]


CUT = {
    "autocast": lambda: Stack(plain(), under_autocast),
    "no_grad": lambda: Stack(plain(), partly_without_grad),
    "a value that is detached later": lambda: Stack(plain(), detached_later),
    "checkpoints": lambda: Stack(plain(), checkpointed),
    "skips, views and sizes": lambda: Stack(plain(), with_skips),
    "a stream written in place": lambda: Stack(each(in_place), lambda m, x: in_order(m, x * 2)),
    "buffers": lambda: Stack(
        each(counting, count=lambda: torch.zeros(()), norm=lambda: nn.BatchNorm1d(WIDTH))
    ),
    "caches": lambda: Stack(each(caching, cache=lambda: torch.zeros(16, WIDTH))),
    "a buffer that is written after its readers": lambda: Stack(
        each(lambda self, x, t: self.linear(x) * t.sqrt(), total=lambda: torch.ones(WIDTH)),
        sharing_a_buffer,
    ),
    "random ops": lambda: Stack(each(lambda s, x: F.dropout(s.linear(x)) + torch.rand_like(x))),
    "a context inside each layer": lambda: Stack(each(lambda s, x: attending(s, x * 2))),
    "nested regions": lambda: Stack(each(lambda self, x: region(self.linear, x) * 2)),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", CUT)
def test_it_works_across_cuts(name, dynamic):
    tolerance = 3e-2 if name == "autocast" else 1e-4
    remarks = check(
        CUT[name](), rows=(4, 4, 6)[: 2 + dynamic], dynamic=dynamic, tolerance=tolerance
    )
    assert counts(remarks) and all(pieces >= 4 for pieces, _ in counts(remarks)), remarks


def test_sizes_stay_symbolic():
    remarks = check(Stack(plain(), with_skips), rows=(4, 6, 10), dynamic=True)
    assert len(counts(remarks)) == 1


def test_inference_is_cut_too():
    with torch.no_grad():
        assert counts(check(CUT["caches"]())) == [(4, 1)]


def test_a_subclass_crosses():
    model, host = Stack(plain()), Host("layers", "subclass")
    x = TwoTensor(torch.randn(4, WIDTH), torch.randn(4, WIDTH))
    results = [call(x) for call in (host.compile(model), model)]
    gradients = [torch.autograd.grad(y.sum(), model.layers[1].linear.weight)[0] for y in results]
    for actual, expected in (results, gradients):
        torch.testing.assert_close((actual.a, actual.b), (expected.a, expected.b))
    assert counts(host.remarks) == [(4, 2)]  # the first input needs no gradient


def spanning_context(model, x):
    with sdpa_kernel(SDPBackend.MATH):
        return in_order(model, x)


def written_through_a_view(model, x):
    first = model.layers[0](x)
    top = first[:2]
    x = model.layers[2](model.layers[1](x))
    top.mul_(2)
    return model.layers[3](x) + first


def with_rows_from_data(model, x):
    return in_order(model, x[x[:, 0] > -1])


def under_a_transform(model, x):
    return torch.vmap(lambda row: in_order(model, row))(x)


LEFT_OUT = {
    "may span it": spanning_context,
    "written in place after it": written_through_a_view,
    "depends on data": with_rows_from_data,
    "would cross it": under_a_transform,
}


@pytest.mark.parametrize("reason", LEFT_OUT)
def test_an_unsound_cut_is_left_out(reason):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert reason in declined(check(Stack(plain(), LEFT_OUT[reason])))


def test_a_whole_step_is_not_cut():
    def step(x):
        return torch.autograd.grad(model(x).sum(), [*model.parameters()])

    model, host, x = Stack(plain()), Host("layers"), torch.randn(4, WIDTH)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        torch.testing.assert_close(host.compile(step, fullgraph=True)(x), step(x))
    assert "its own backward" in declined(host.remarks) and not counts(host.remarks)


def test_collectives_stay_in_one_graph_for_a_scheduler():
    slow_link.register()
    model = Stack(each(lambda self, x: self.linear(x) + slow_link.reduced(x.detach())))
    assert "its collectives" in declined(check(model, "overlap"))
    torch.compiler.reset()
    assert counts(check(model))


def test_logits_stay_with_their_loss():
    def loss(x):
        logits = [head(x) for head in heads]
        return sum(F.cross_entropy(each, labels) for each in logits)

    heads = nn.ModuleList(nn.Linear(WIDTH, 136) for _ in range(3))
    host = Host("layers", "chunking", options={"chunking.chunk_bytes": "4KiB"})
    x, labels = torch.randn(64, WIDTH), torch.arange(64)
    torch.testing.assert_close(host.compile(loss)(x), loss(x))
    assert "from their loss" in declined(host.remarks)
    assert sum("chunk_rows" in remark.data for remark in host.remarks) == 3


def test_weights_keep_their_marks_for_cuda_graphs(monkeypatch):
    from fxgraft.backend.dry_run import DryRun

    generate, static = DryRun._generate, []

    def noting(self, gm, inputs, **kwargs):
        if not kwargs.get("is_backward"):
            static.append(sorted(inputs[index].shape for index in kwargs["static_input_idxs"]))
        return generate(self, gm, inputs, **kwargs)

    monkeypatch.setattr(DryRun, "_generate", noting)
    check(Stack(plain()), rows=(4,))
    assert static == [[(WIDTH,), (WIDTH, WIDTH)]]


def test_a_stranger_cuts_by_other_rules():
    def propose_cuts(gm):
        return [node for node in gm.graph.nodes if node.target == "sin"]

    def fn(x):
        for _ in range(5):
            x = x.sin() @ x
        return x

    host, x = Host(plugin("sines", propose_cuts=propose_cuts)), torch.randn(4, 4)
    torch.testing.assert_close(host.compile(fn)(x), fn(x))
    assert counts(host.remarks) == [(5, 1)]


def test_a_cut_that_is_no_node_fails_its_plugin():
    host = Host(plugin("bad", propose_cuts=lambda: ["layers.1"]))
    with pytest.raises(Exception, match="a cut is a node"):
        host.compile(torch.sin)(torch.ones(2))
    assert isinstance(host.remarks[0], fxgraft.Remark)
