"""Checks every built-in rule numerically, on every choice of scaled inputs and split dimension."""

import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

from fxgraft import Refuse, Scale
from fxgraft.testing import Host, check_chunk_rule, check_scale_rule
from fxgraft_chunking.rules import chunk_rules, scale_rules
from fxgraft_chunking.rules.families import FMA, aten, prims
from support.graphs import trace

N = 4  # every dimension has this size, so a rule that confuses two cannot hide behind shapes


class Zeros:
    """An argument that the graph makes with ``full(0)``."""


def f(rank=2):
    return torch.randn((N,) * rank, dtype=torch.float64)


def i(rank=2):
    return torch.rand((N,) * rank).argsort(-1)


def calls():
    unary = "neg alias clone detach abs relu exp expm1 tanh sigmoid sin cos erf reciprocal sign"
    unary += " round floor ceil t tril triu"
    for name in unary.split():
        yield getattr(aten, name).default, f()
    for name in ("log", "log1p", "sqrt", "rsqrt"):
        yield getattr(aten, name).default, f().abs()
    for name in ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"):
        for other in (f(), f(1), f()[:, :1], Zeros, 0.01):
            if not (name == "div" and other is Zeros):
                overload = "Scalar" if isinstance(other, float) else "Tensor"
                yield getattr(getattr(aten, name), overload), f(), other
    for op in (aten.maximum.default, aten.minimum.default, aten.max.other, aten.min.other):
        yield op, f(), f()
    for op in (aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default):
        yield op, f(), 0.5
    for name in ["zeros_like", "ones_like", "leaky_relu", "hardswish", "elu"]:
        yield getattr(aten, name).default, f()
    yield aten._conj.default, f().cdouble()
    yield aten.full_like.default, f(), 2.0
    yield aten.gelu_backward.default, f(), f()
    yield aten.silu_backward.default, f(), f()
    yield aten.softplus_backward.default, f(), f(), 1.0, 20.0
    yield aten.pow.Tensor_Scalar, f(), 2
    yield aten.div.Tensor_mode, f(), f(), {"rounding_mode": "floor"}
    for other in (f(), Zeros):
        yield FMA.default, f(), f(), other
        yield aten.where.self, f() > 0, f(), other
        yield aten.addmm.default, other, f(), f()
    yield aten.addmm.default, f(1), f(), f()
    yield aten.mm.default, f(), f()
    yield aten.bmm.default, f(3), f(3)
    for dtype in (torch.float32, torch.int64):
        yield prims.convert_element_type.default, 5 * f(), dtype
        yield aten._to_copy.default, 5 * f(), {"dtype": dtype}
    for op in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
        yield op, f(), [N * N]
    yield aten.squeeze.dim, f()[None], 0
    yield aten.unsqueeze.default, f(), 1
    yield aten.expand.default, f(), [N, -1, -1]
    yield aten.permute.default, f(3), [2, 0, -2]
    yield aten.transpose.int, f(3), 0, 2
    yield aten.repeat.default, f(), [2, 1]
    for fill in (0, 1.5):
        yield aten.masked_fill.Scalar, f(), f() > 0, fill
        yield aten.constant_pad_nd.default, f(), [1, 2], fill
    for op in (aten.index.Tensor, aten._unsafe_index.Tensor):
        yield op, f(3), [None, i(1)]
        yield op, f(), [i()]
        yield op, f(), [i(1), i(1)]
    for op, base in itertools.product((aten.index_put, aten._unsafe_index_put), (f(), Zeros)):
        yield op.default, base, [None, i(1)], f(), True
        yield op.default, base, [i(1) // 2], f(), True
        yield op.default, base, [None, i(1)[1:]], f(1)[1:], False
    for dim in (0, 1, -1):
        yield from calls_along(dim)


def calls_along(dim):
    for keep in (False, True):
        for op in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default):
            yield op, f(3), [dim], keep
        yield aten.logsumexp.default, f(3), [dim], keep
        yield aten.linalg_vector_norm.default, f(3), 2, [dim], keep
        for op in (aten.max.dim, aten.min.dim, aten.prod.dim_int):
            yield op, f(3), dim, keep
        for op in (aten.argmax.default, aten.argmin.default):
            yield op, f(3), dim, keep
        for op in (aten.any.dim, aten.all.dim):
            yield op, f(3) > 0, dim, keep
        for op in (aten.var, aten.std, aten.var_mean):
            yield op.correction, f(3), [dim], {"keepdim": keep}
    yield prims.var.default, f(3), [dim % 3], 1.0
    for op in (aten.cumsum, aten.cumprod, aten.logcumsumexp, aten.sort):
        yield op.default, f(), dim
    for op in (aten._softmax, aten._log_softmax):
        yield op.default, f(), dim, False
    for op in (aten._safe_softmax, aten.glu):
        yield op.default, f(), dim
    for op in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        yield op.default, f(), f(), dim, torch.float64
    yield aten.unsafe_split.Tensor, f(), 3, dim
    yield aten._fft_r2c.default, f(), [dim % 2], 0, True
    yield aten._fft_c2r.default, f().cdouble(), [dim % 2], 0, 2 * N - 2
    yield aten._fft_c2c.default, f().cdouble(), [dim % 2], 0, True
    yield aten.roll.default, f(), [1], [dim] * (dim >= 0)
    yield aten.flip.default, f(), [dim]
    yield prims.rev.default, f(), [dim % 2]
    yield aten.topk.default, f(), 2, dim
    yield aten.slice.Tensor, f(), dim, 1, 3
    yield aten.select.int, f(3), dim, 1
    yield aten.unbind.int, f(3), dim
    yield aten.split.Tensor, f(), 3, dim
    yield aten.split_with_sizes.default, f(), [1, 3], dim
    yield aten.index_select.default, f(), dim, i(1)
    yield aten.gather.default, f(), dim, i()
    for base in (f(), Zeros):
        index = i() if dim else i().T
        yield aten.scatter.src, base, dim, index, f()
        yield aten.scatter_add.default, base, dim, i(), f()
        yield aten.scatter_reduce.two, base, dim, i(), f(), "amax"
        yield aten.scatter.value, base, dim, index.narrow(dim, 0, 1), 0
        yield aten.scatter.value, base, dim, index.narrow(dim, 0, 1), -1.0
        yield aten.slice_scatter.default, base, f().narrow(dim, 0, 2), dim, 1, 3
        yield aten.select_scatter.default, base, f(1), dim, 2
        yield aten.cat.default, [f(), base], dim
        yield aten.stack.default, [f(), base], dim


def graph_of(op, *args):
    """One op in a graph of its own, and the graph's inputs."""
    *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
    graph, inputs = torch.fx.Graph(), []

    def as_node(arg):
        if arg is Zeros:
            return graph.call_function(aten.full.default, ([N, N], 0), {"dtype": torch.float64})
        if not isinstance(arg, torch.Tensor):
            return arg
        inputs.append(arg)
        return graph.placeholder(f"input{len(inputs)}")

    graph.output(graph.call_function(op, tuple(pytree.tree_map(as_node, args)), kwargs))
    return torch.fx.GraphModule({}, graph), *inputs


def answers(check, cases):
    host = Host("chunking")
    return [answer for case in cases for answer in check(host, *graph_of(*case), must_accept=False)]


def ops_in(found):
    return {answer.arguments["node"].target.overloadpacket for answer in found}


def test_an_accepted_factor_really_moves_to_the_output():
    found = answers(check_scale_rule, calls())
    assert ops_in(found) == set(scale_rules.RULES)
    never = {op for op, rule in scale_rules.RULES.items() if rule is scale_rules.nonlinear}
    assert {aten.exp, aten.log, aten.tanh, aten.eq} <= never

    def accepting(nonnegative):
        return ops_in(a for a in found if a.accepted and a.answer.nonnegative == nonnegative)

    only_if_nonnegative = {aten.amax, aten.amin, aten.abs, aten.relu, aten.maximum, aten.minimum}
    assert accepting(True) == ops_in(found) - never
    assert accepting(False) == accepting(True) - only_if_nonnegative


@pytest.mark.parametrize(
    ("call", "scaled"),
    [
        ((aten.mul.Tensor, f(), f()), (0, 1)),
        ((aten.div.Tensor, f(), f()), (1,)),
        ((aten.add.Tensor, f(), 0.01), (0,)),
        ((aten.where.self, f() > 0, f(), f()), (1,)),
        ((aten.scatter_add.default, f(), 1, i(), f()), (2,)),
        ((aten.scatter.value, f(), 1, i(), -1.0), (0,)),
        ((FMA.default, f(), f(), f()), (0,)),
        ((prims.convert_element_type.default, f(), torch.int64), (0,)),
    ],
)
def test_an_unsound_factor_is_refused_with_a_reason(call, scaled):
    found = answers(check_scale_rule, [call])
    inputs = found[0].arguments["node"].all_input_nodes
    scales = {inputs[index]: Scale("s") for index in scaled}
    [answer] = [asked.answer for asked in found if asked.arguments["scales"] == scales]
    assert isinstance(answer, Refuse) and str(call[0]) in answer.reason


def test_different_factors_do_not_mix():
    a, b, node, _ = trace(torch.add, f(), f()).graph.nodes
    scales = {a: Scale("s"), b: Scale("t")}
    assert isinstance(Host("chunking").ask("propagate_scale", node=node, scales=scales), Refuse)


def test_an_accepted_split_really_gives_the_whole():
    accepted = (answer for answer in answers(check_chunk_rule, calls()) if answer.accepted)
    assert ops_in(accepted) >= set(chunk_rules.RULES)


def test_values_that_are_split_along_the_indexed_dimension_are_refused():
    arguments = f(), [None, i(1)], f(1), False
    assert check_chunk_rule(Host("chunking"), aten.index_put.default, *arguments)
