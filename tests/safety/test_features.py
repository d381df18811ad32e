"""Each feature of torch.compile, around a loss that chunking takes and a sum that patterns take."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import fxgraft
from fxgraft import testing
from support.losses import assert_same, strategies

VOCAB = 136
OPTIONS = {"chunking.chunk_bytes": 7 * VOCAB * 4, "on_error": "raise"}


def hidden(x, a):
    return (x @ a + x.sin() @ a.t()).tanh()


def head(h, w, y):
    return F.cross_entropy(h @ w.t(), y)


def plain(x, a, w, y):
    return head(hidden(x, a), w, y)


def graph_break(x, a, w, y):
    h = hidden(x, a)
    torch._dynamo.graph_break()
    loss = head(h, w, y)
    torch._dynamo.graph_break()
    return loss * 2


def cond_before(x, a, w, y):
    return head(torch.cond(x.sum() > 0, hidden, lambda x, a: x @ a, (x, a)), w, y)


def cond_around(x, a, w, y):
    return torch.cond(x.sum() > 0, plain, lambda x, a, w, y: head(x @ a, w, y), (x, a, w, y))


def nested_regions(x, a, w, y):
    return head(_hidden_region(_hidden_region(x, a), a), w, y)


def nested_loss(x, a, w, y):
    return _head_region(hidden(x, a), w, y) + _head_region(x, w, y)


_hidden_region = torch.compiler.nested_compile_region(hidden)
_head_region = torch.compiler.nested_compile_region(head)


def mutated_labels(x, a, w, y):
    loss = plain(x, a, w, y.clone())
    y.add_(1).remainder_(VOCAB)
    return loss + plain(x, a, w, y)


def mutated_weight(x, a, w, y):
    with torch.no_grad():
        loss = plain(x, a, w, y)
        w.mul_(0.5)
    return loss + plain(x, a, w, y)


def aliased_outputs(x, a, w, y):
    logits = hidden(x, a) @ w.T
    loss = F.cross_entropy(logits, y)
    return loss, logits, logits[1:], logits.detach(), x, x.T, loss


def empty(x, a, w, y):
    none = F.cross_entropy(hidden(x[:0], a) @ w.T, y[:0], reduction="sum")
    return plain(x, a, w, y) + none, torch.cat([x[:0] @ a, x @ a])


def autocast(x, a, w, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return plain(x, a, w, y)


def checkpointed_body(x, a, w, y):
    return head(checkpoint(hidden, x, a, use_reentrant=False), w, y)


def checkpointed_loss(x, a, w, y):
    return checkpoint(plain, x, a, w, y, use_reentrant=False)


def make_inputs(rows=40):
    x, a, w = torch.randn(rows, 8).abs(), torch.randn(8, 8) / 3, torch.randn(VOCAB, 8)
    return [*(t.requires_grad_() for t in (x, a, w)), torch.randint(VOCAB, (rows,))]


def outcome(fn, inputs):
    """The outputs, which of them share memory, the gradients, and the inputs afterwards."""
    inputs = copy.deepcopy(inputs)
    outputs = pytree.tree_leaves(fn(*inputs))
    gradients = torch.autograd.grad(outputs[0] * -2.5, inputs[:3])
    places = [t.untyped_storage().data_ptr() for t in (*inputs, *outputs)]
    return [places.index(place) for place in places], (outputs, gradients, inputs)


def assert_as_eager(fn, compiled, inputs, tolerance=1e-5):
    (found_aliases, found), (aliases, expected) = outcome(compiled, inputs), outcome(fn, inputs)
    assert_same(found, expected, tolerance)
    assert found_aliases == aliases


FEATURES = [graph_break, cond_before, cond_around, nested_regions, nested_loss, mutated_labels]
FEATURES += [mutated_weight, aliased_outputs, empty, autocast, checkpointed_body, checkpointed_loss]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("fn", FEATURES)
def test_a_feature_gives_eagers_results(compile_all, fn, dynamic):
    with fxgraft.record() as report:
        compiled = compile_all(fn, OPTIONS, dynamic=dynamic)
        for rows in (40, 27) if dynamic else (40,):
            assert_as_eager(fn, compiled, make_inputs(rows), 3e-2 if fn is autocast else 1e-5)
    if fn not in (cond_around, nested_loss):
        assert strategies(report), report


@pytest.mark.gpu(real="CUDA graphs and timed kernels")
@pytest.mark.parametrize("mode", ["max-autotune", "reduce-overhead"])
def test_a_mode_gives_eagers_results(mode, monkeypatch):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "chunking.chunk_bytes=4KiB, on_error=raise")
    compiled = torch.compile(plain, backend="fxgraft", mode=mode)
    with fxgraft.record() as report:
        for _ in range(4):  # a CUDA graph is warmed up, recorded, then replayed
            torch.compiler.cudagraph_mark_step_begin()
            assert_as_eager(plain, compiled, make_inputs())
    assert strategies(report) == ["deferred scale"]


def test_under_the_cpp_wrapper_chunking_declines():
    host = testing.Host("chunking", options=OPTIONS | {"inductor.cpp_wrapper": True})
    assert_as_eager(plain, host.compile(plain), make_inputs())
    [remark] = host.remarks
    assert remark.status == "declined" and "cpp_wrapper" in remark.message


@pytest.mark.thorough
@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_under_the_cpp_wrapper_the_other_built_ins_work():
    def step(x, a, w, y):
        def block(x):
            return F.dropout(torch.cat([hidden(x, a) @ a, x @ a]), 0.5)

        loss = head(checkpoint(block, x, use_reentrant=False), w, y.repeat(2))
        with torch.fx.traceback.annotate({"phase": "backward"}):
            return torch.autograd.grad(loss, (x, a, w))

    inputs, results = make_inputs(), []
    options = OPTIONS | {"inductor": {"cpp_wrapper": True, "fallback_random": True}}
    with fxgraft.record() as report:
        for fn in (torch.compile(step, backend="fxgraft", options=options), step):
            torch.manual_seed(0)
            results.append(fn(*inputs))
    assert_same(*results)
    assert {r.plugin for r in report.remarks if r.status == "applied"} == {"patterns", "remat"}
