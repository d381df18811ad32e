"""Checks every built-in rule numerically, on every choice of scaled inputs and split dimension."""

import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

from fxgraft import Refuse, Scale, Split
from fxgraft_chunking import chunk_rules, scale_rules
from fxgraft_chunking.nodes import FMA, aten, prims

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
        yield op.default, base, [None, i(1)], f(1), False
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


class Call:
    """One op in a graph of its own."""

    def __init__(self, op, *args):
        *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
        graph, self.values = torch.fx.Graph(), {}

        def as_node(arg):
            if arg is Zeros:
                node, arg = graph.call_function(aten.full.default, ([N, N], 0)), 0 * f()
            elif isinstance(arg, torch.Tensor):
                node = graph.placeholder(f"input{len(self.values)}")
            else:
                return arg
            node.meta["val"] = self.values[node] = arg
            return node

        self.node = graph.call_function(op, tuple(pytree.tree_map(as_node, args)), kwargs)
        self.node.meta["val"] = self.run({})

    def run(self, replaced):
        values = self.values | replaced
        return self.node.target(*torch.fx.map_arg(self.node.args, values.get), **self.node.kwargs)


def scale_cases(call):
    floats = [n for n, v in call.values.items() if v.is_floating_point() and n.op == "placeholder"]
    for count in range(1, len(floats) + 1):
        yield from itertools.combinations(floats, count)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("nonnegative", [False, True])
def test_an_accepted_factor_really_moves_to_the_output(seed, nonnegative):
    torch.manual_seed(seed)
    scale, ruled, accepted = Scale("s", nonnegative), set(), set()
    for call in itertools.starmap(Call, calls()):
        for scaled in scale_cases(call):
            answer = scale_rules.scale_rule(call.node, dict.fromkeys(scaled, scale))
            ruled |= {call.node.target.overloadpacket} if answer is not None else set()
            if answer != scale:
                continue
            accepted.add(call.node.target.overloadpacket)
            for s in (0.25, 0.0) if nonnegative else (0.25, -2.5, 0.0):
                expected = pytree.tree_map(lambda t, s=s: s * t, call.run({}))
                actual = call.run({node: s * call.values[node] for node in scaled})
                torch.testing.assert_close(actual, expected, msg=call.node.format_node())
    assert ruled == set(scale_rules.RULES)
    only_if_nonnegative = {aten.amax, aten.amin, aten.abs, aten.relu, aten.maximum, aten.minimum}
    never = {op for op, rule in scale_rules.RULES.items() if rule is scale_rules.nonlinear}
    assert accepted == ruled - never - (set() if nonnegative else only_if_nonnegative)
    assert {aten.exp, aten.log, aten.tanh, aten.eq} <= never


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
    call = Call(*call)
    inputs = list(call.values)
    answer = scale_rules.scale_rule(call.node, {inputs[k]: Scale("s") for k in scaled})
    assert isinstance(answer, Refuse) and str(call.node.target) in answer.reason


def test_different_factors_do_not_mix():
    call = Call(aten.add.Tensor, f(), f())
    scales = dict(zip(call.values, [Scale("s"), Scale("t")]))
    assert isinstance(scale_rules.scale_rule(call.node, scales), Refuse)


def joined(parts, how):
    if isinstance(how, int):
        return torch.cat(parts, how)
    return getattr(torch.stack(parts), how)(0)


@pytest.mark.parametrize("seed", range(3))
def test_an_accepted_split_really_gives_the_whole(seed):
    torch.manual_seed(seed)
    accepted = set()
    for call in itertools.starmap(Call, calls()):
        for source, value in call.values.items():
            for dim in (d for d, size in enumerate(value.shape) if size == N):
                split = chunk_rules.chunk_rule(call.node, {source: dim})
                if not isinstance(split, Split):
                    continue
                accepted.add(call.node.target.overloadpacket)
                dims = {**split.inputs, source: dim}
                parts = [
                    call.run({n: call.values[n].narrow(d, *cut) for n, d in dims.items()})
                    for cut in ((0, 1), (1, N - 1))
                ]
                results = zip(*map(pytree.tree_leaves, parts))
                actual = list(map(joined, results, pytree.tree_leaves(split.output)))
                expected = pytree.tree_leaves(call.run({}))
                torch.testing.assert_close(actual, expected, msg=call.node.format_node())
    assert accepted >= set(chunk_rules.RULES)
