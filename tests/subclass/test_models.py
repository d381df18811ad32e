"""Real subclasses through ``torch.compile``: eager's values, from the hook's wrappers."""

import copy
import uuid

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.decomposition import select_decomp_table
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.two_tensor import TwoTensor

from fxgraft.backend.entry import backend
from fxgraft.testing import plugin
from support.subclasses import Named, assert_same, two

FORWARD = {"subclass forward"}
# Before torch 2.13 the backward's wrappers cannot be replaced.
BACKWARD = {"subclass unwrap", "subclass wrap"} if torch.__version__ >= "2.13" else {"torch"}


def compiled(fn, inductor=(), options=(), **kwargs):
    options = {"only": ["subclass"], "inductor": dict(inductor)} | dict(options)
    return torch.compile(fn, backend="fxgraft", options=options, fullgraph=True, **kwargs)


def step(fn, *inputs):
    """The outputs, and the gradients of the first for an upstream gradient other than 1."""
    outputs = fn(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    upstream = outputs[0].detach() * -2.5
    return outputs, torch.autograd.grad(outputs[0], leaves, upstream, allow_unused=True)


@pytest.fixture
def check(ran):
    def check(fn, fast, *inputs):
        step(fast, *inputs)  # compiles, which is slow under a profiler
        result, wrappers = ran(step, fast, *inputs)
        assert_same(result, step(fn, *inputs))
        assert wrappers == FORWARD | BACKWARD

    return check


def mixed(x, w):
    return (x * w).sin(), w.cos(), x.detach().t() + 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("dynamic", [False, True])
def test_two_tensor(check, depth, dynamic):
    fast = compiled(mixed, dynamic=dynamic)
    for rows, width in [(3, 5), (7, 4)][: 1 + dynamic]:
        w = torch.randn(width, requires_grad=True)
        check(mixed, fast, two(rows, width, depth=depth).requires_grad_(), w)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dtensor(check, mesh, dynamic):
    def layer(x, w):
        return ((x @ w).relu(),)

    fast = compiled(layer, dynamic=dynamic)
    for rows in (3, 7)[: 1 + dynamic]:
        x = DTensor.from_local(torch.randn(rows, 4), mesh, [Shard(0)]).requires_grad_()
        w = DTensor.from_local(torch.randn(4, 5), mesh, [Replicate()]).requires_grad_()
        check(layer, fast, x, w)
        ([y], grads), (_, expected) = step(fast, x, w), step(layer, x, w)
        assert y.device_mesh is mesh
        assert (y.shape, y.placements) == ((2 * rows, 5), (Shard(0),))
        assert [g.placements for g in grads] == [g.placements for g in expected]


@pytest.mark.parametrize("options", [{}, {"budget.peak": "min"}], ids=["default", "budget"])
def test_jagged_nested_tensor(ran, options):
    def layer(x, w):
        return torch.nn.functional.linear(x, w).sin()

    def run(fn, x, w):
        y = fn(x, w)
        dx, dw = torch.autograd.grad(y.values().square().sum(), [x, w])
        assert y.shape[:2] == dx.shape[:2] == x.shape[:2]
        return y.values(), y.offsets(), dx.values(), dw

    fast = compiled(layer, options=options, dynamic=True)
    w = torch.randn(6, 4, requires_grad=True)
    for lengths in ([2, 3, 5], [4, 2, 3, 7, 2]):
        rows = [torch.randn(length, 4) for length in lengths]
        x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        assert_same(run(fast, x, w), run(layer, x, w))
    assert ran(run, fast, x, w)[1] == FORWARD | BACKWARD


@pytest.fixture
def int8_model():
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    quantization.quantize_(model.eval(), quantization.Int8WeightOnlyConfig())
    return model


def test_torchao_int8_model(check, int8_model):
    def fn(x, *biases):
        return (int8_model(x),)

    x = torch.randn(4, 32, requires_grad=True)
    check(fn, compiled(fn), x, int8_model[0].bias, int8_model[2].bias)


def test_torchao_int8_model_under_freezing(ran, int8_model):
    model, x = int8_model, torch.randn(4, 32)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        fast = compiled(model)
        assert_same(fast(x), model(x))
        assert ran(fast, x)[1] == FORWARD


def test_a_frozen_subclass_with_two_leaves_is_one_none(ran, report):
    model = torch.nn.Linear(4, 3).eval()
    model.weight = torch.nn.Parameter(two(3, 4))
    reference, x = copy.deepcopy(model), two(2, 4)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        fast = compiled(model)
        assert_same(fast(x), reference(x))
        assert ran(fast, x)[1] == FORWARD
    [remark] = report.remarks
    assert remark.data["source"].count("None, args[1]") == 1 and remark.phase == "inference"


def test_mutated_inputs_views_and_values_that_are_not_tensors():
    def fn(x, state):
        state.add_(1)
        y = x * state
        return y, x.view(-1), y.shape[0] + 1, None

    x, state = two(3, 5).requires_grad_(), two(3, 5)
    ours, eager = state.clone(), state.clone()
    assert_same(step(compiled(fn, dynamic=True), x, ours), step(fn, x, eager))
    assert_same(ours, eager)


def test_an_effect_and_no_output(capfd):
    def fn(x):
        torch.ops.aten._print("from the graph")
        x.mul_(2)

    x = two(3)
    expected = x * 2
    compiled(fn)(x)
    assert_same(x, expected)
    assert "from the graph" in capfd.readouterr().out


def test_gradients_that_are_all_none(check):
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: None)

    def fn(x):
        return (Blocked.apply(x),)

    x = two(3).requires_grad_()
    assert step(fn, x)[1] == (None,)
    check(fn, compiled(fn), x)


def test_odd_attribute_names(ran):
    # Dynamo's own guards fail on these names, so the backend gets the graph directly.
    x = Named({name: torch.randn(3) for name in ("a b", "class", "q'x", "µ")})
    graph = torch.fx.symbolic_trace(lambda x: (x.sin(),))
    fast = backend(graph, [x], options={"only": ["subclass"]})
    assert_same(fast(x), graph(x))
    assert ran(fast, x)[1] == FORWARD


def test_an_async_collective_input_is_waited_on(ran):
    fast, x = compiled(lambda x: x.sin()), torch.randn(3)
    fast(AsyncCollectiveTensor(x))
    pending = AsyncCollectiveTensor(x)
    result, wrappers = ran(fast, pending)
    assert_same([result + 0, fast(x)], [x.sin()] * 2)
    assert wrappers == FORWARD and (pending.completed or torch.__version__ < "2.13")


@pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier graphs do the waiting themselves")
def test_an_async_collective_inside_a_subclass_is_waited_on():
    fast, x = compiled(lambda x: x.sin()), two(3)
    for _ in range(2):
        pending = TwoTensor(AsyncCollectiveTensor(x.a), AsyncCollectiveTensor(x.b))
        assert_same(fast(pending), x.sin())
    assert pending.a.completed and pending.b.completed


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch cannot run such a graph before")
def test_a_size_that_a_decomposition_specialises(monkeypatch, ran):
    def tan(x):
        rows.append(int(x.shape[0]))
        return x.sin() / x.cos()

    def fn(x):
        return x.tan(), x.sum(0)

    monkeypatch.setitem(select_decomp_table(), torch.ops.aten.tan.default, tan)
    fast, rows = compiled(fn, dynamic=True), []
    for width in (5, 7):
        x = two(3, width)
        assert_same(fast(x), fn(x))
    assert ran(fast, x)[1] == FORWARD and rows == [3, 3]


@pytest.mark.thorough
def test_inputs_that_stop_sharing_a_size_or_a_stride():
    def fn(x, y):
        return x.sin(), y.cos()

    fast = compiled(fn, dynamic=True)
    for x, y in [(two(3, 5), two(3, 5)), (two(4, 6), two(7, 6)), (two(4, 6), two(7, 9)[:, :6])]:
        assert_same(fast(x, y), fn(x, y))


@pytest.mark.seam
@pytest.mark.usefixtures("graph_caches")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_hit_gets_the_same_wrappers(check, report, dynamic):
    if dynamic and torch.__version__ < "2.13":
        pytest.skip("torch does not cache a subclass with dynamic shapes")

    def fn(x):
        return (x.sin(),)

    salt = plugin(uuid.uuid4().hex, graph_passes=lambda: [])
    x = Named({"a": torch.randn(3, 5), "b": torch.randn(3, 5)}).requires_grad_()
    sources = []
    for hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        options = {"only": ["subclass"], "plugins": [salt]}
        check(fn, torch.compile(fn, backend="fxgraft", options=options, dynamic=dynamic), x)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        sources.append([(remark.message, remark.data) for remark in report.remarks])
        report.remarks.clear()
    assert sources[0] == sources[1] != []


def test_a_backward_inside_a_compiled_function_does_not_compile_the_wrappers():
    def train(x):
        x.sin().sum().backward()

    x = two(3).requires_grad_()
    counters.clear()
    torch.compile(train, backend="fxgraft", options={"only": ["subclass"]})(x)
    assert_same(x.grad, x.detach().cos())
    files = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in files and not any(file.startswith("<fxgraft") for file in files)


@pytest.mark.thorough
def test_compiled_autograd():
    x = two(3).requires_grad_()
    loss = compiled(lambda x: x.sin())(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_same(x.grad, x.detach().cos())
