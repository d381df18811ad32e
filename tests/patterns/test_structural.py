import operator

import pytest
import torch

import fxgraft
from fxgraft import Arg, CallFunction, KeywordArg, ListOf
from support.graphs import trace

aten = torch.ops.aten
A, B, C = (torch.randn(2, 2) for _ in range(3))


def result_of(fn, *inputs, **kwargs):
    return trace(fn, *inputs, **kwargs).graph.output_node().args[0]


def call(op, *args, **kwargs):
    """A node spelled exactly as given, where each tensor is an input."""
    graph = torch.fx.Graph()

    def node(value):
        if not torch.is_tensor(value):
            return value
        made = graph.placeholder("x")
        made.meta["val"] = value
        return made

    return graph.call_function(op, *torch.fx.node.map_aggregate((args, kwargs), node))


def test_a_match_holds_its_nodes_targets_and_captures_depth_first():
    root = result_of(lambda a, b, c: (a @ b + c) * 3, A, B, C)
    a, b, c, mm, add, mul, _ = root.graph.nodes
    inner = CallFunction(aten.add, CallFunction(aten.mm, Arg(), Arg()), Arg())
    match = CallFunction([aten.div, aten.mul], inner, KeywordArg("scale")).match(root)
    assert match and (match.node, match.nodes) == (mul, [mm, add, mul])
    assert match.targets == [aten.mm.default, aten.add.Tensor, aten.mul.Tensor]
    assert (match.args, match.kwargs) == ([a, b, c], {"scale": 3})


def test_a_failure_is_falsy_and_holds_its_reason():
    pattern = CallFunction(aten.relu, CallFunction(aten.mm, Arg(), Arg()))
    miss = pattern.match(result_of(lambda a: a.sin().relu(), A))
    assert not miss
    assert (miss.reason, miss.node.name) == ("expected mm, found sin", "sin")


@pytest.mark.parametrize(
    "pattern",
    [
        CallFunction(aten.cat, Arg()),
        CallFunction(aten.cat, Arg(), 0),
        CallFunction(aten.cat.default, dim=0, tensors=[Arg(), Arg()]),
        CallFunction(aten.cat, (Arg(), Arg()), dim=-2),
    ],
)
def test_defaults_keywords_and_positions_are_read_by_the_schema(pattern):
    cat = aten.cat.default
    assert pattern.match(call(cat, [A, B]))
    assert pattern.match(call(cat, [A, B], 0))
    assert pattern.match(call(cat, dim=0, tensors=[A, B]))
    assert "found 1" in pattern.match(call(cat, [A, B], dim=1)).reason


def test_keyword_order_makes_no_difference_and_a_default_is_captured():
    pattern = CallFunction(aten.addmm, Arg(), Arg(), Arg(), alpha=2, beta=KeywordArg("beta"))
    assert pattern.match(call(aten.addmm.default, A, B, C, beta=5, alpha=2)).kwargs == {"beta": 5}
    assert pattern.match(call(aten.addmm.default, A, B, C, alpha=2)).kwargs == {"beta": 1}


def test_a_packet_stands_for_its_functional_overloads_with_their_defaults():
    add = CallFunction(aten.add, Arg(), Arg())
    assert add.match(call(aten.add.Tensor, A, B)) and add.match(call(aten.add.Scalar, A, 2))
    scaled = add.match(call(aten.add.Tensor, A, B, alpha=3))
    assert scaled.reason == "expected add with alpha=1, found 3"
    assert "found aten.add.out" in add.match(call(aten.add.out, A, B, out=C)).reason
    assert not add.match(call(aten.add_.Tensor, A, B))


def test_constants_and_nested_lists_must_agree():
    pattern = CallFunction(aten.constant_pad_nd, Arg(), [1, KeywordArg("right")], 0.5)
    pad = aten.constant_pad_nd.default
    assert pattern.match(call(pad, A, [1, 4], 0.5)).kwargs == {"right": 4}
    for wrong in ([2, 4], 0.5), ([1, 4, 0, 0], 0.5), ([1, 4], 0.0):
        assert not pattern.match(call(pad, A, *wrong))


def test_a_repeated_name_must_bind_the_same_value():
    pattern = CallFunction(aten.mul, KeywordArg("x"), KeywordArg("x"))
    assert pattern.match(result_of(lambda a: a * a, A))
    assert "'x' to be one value" in pattern.match(result_of(lambda a, b: a * b, A, B)).reason


def test_a_sub_pattern_used_twice_is_one_node_and_two_are_not():
    sin, other = CallFunction(aten.sin, Arg()), CallFunction(aten.sin, Arg())
    shared = result_of(lambda a: (s := a.sin()) + s, A)
    separate = result_of(lambda a: a.sin() + a.sin(), A)
    assert len(CallFunction(aten.add, sin, sin).match(shared).args) == 1
    assert not CallFunction(aten.add, sin, sin).match(separate)
    assert CallFunction(aten.add, sin, other).match(separate)
    assert not CallFunction(aten.add, sin, other).match(shared)


@pytest.mark.parametrize(
    ("users", "reason"),
    [
        (None, "the sin has a user outside the match: exp"),
        (1, "expected sin to have 1 users, found 2"),
        (2, None),
        ("any", None),
    ],
)
def test_users_outside_the_match_must_be_expected(users, reason):
    root, _ = result_of(lambda a: ((s := a.sin()).cos(), s.exp()), A)
    outcome = CallFunction(aten.cos, CallFunction(aten.sin, Arg(), users=users)).match(root)
    assert getattr(outcome, "reason", None) == reason


def test_list_of_captures_each_item_and_shares_keywords():
    pattern = CallFunction(aten.cat, ListOf(CallFunction(aten.mm, Arg(), KeywordArg("w"))), Arg())
    root = result_of(lambda a, b, w: torch.cat([a @ w, b @ w], 1), A, B, C)
    a, b, w, *_ = root.graph.nodes
    match = pattern.match(root)
    assert (match.args, match.kwargs, len(match.nodes)) == ([[a, b], 1], {"w": w}, 3)
    assert not pattern.match(result_of(lambda a, b, w: torch.cat([a @ w, a @ b]), A, B, C))
    assert not pattern.match(result_of(lambda a, w: torch.cat([a @ w, a]), A, C))


def test_a_sub_pattern_from_outside_a_list_is_the_same_for_every_item():
    sin = CallFunction(aten.sin, Arg())
    cat = CallFunction(aten.cat, ListOf(CallFunction(aten.mul, sin, Arg())))
    pattern = CallFunction(aten.mm, cat, sin)
    assert pattern.match(result_of(lambda a: torch.cat([(s := a.sin()) * 2, s * 3]) @ s, A))
    assert not pattern.match(
        result_of(lambda a: torch.cat([a.sin() * 2, (s := a.sin()) * 3]) @ s, A)
    )


def test_a_pattern_for_reshape_matches_the_view_that_tracing_makes_of_it():
    pattern = CallFunction(aten.reshape, Arg(), [4])
    assert pattern.match(result_of(lambda a: a.reshape(4), A))
    assert not pattern.match(result_of(lambda a: a.reshape(1, 4), A))


def test_functions_with_no_schema_match_by_position():
    pattern = CallFunction(operator.getitem, CallFunction(aten.sort, Arg(), users="any"), 1)
    assert pattern.match(result_of(lambda a: a.sort()[1], A))
    assert not pattern.match(result_of(lambda a: a.sort()[0], A))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: CallFunction("mm", Arg()), "takes an op"),
        (lambda: CallFunction(aten.mm, Arg()), "fit no overload of aten.mm"),
        (lambda: CallFunction(aten.sin, Arg(), alpah=1), "fit no overload"),
        (lambda: CallFunction(aten.sin, Arg), "Call it"),
        (lambda: CallFunction(torch.sin, Arg()), "Use torch.ops.aten.sin"),
        (lambda: CallFunction(aten.sin, Arg(), users=-1), "users must be"),
    ],
)
def test_a_malformed_pattern_raises_at_once(make, expected):
    with pytest.raises(fxgraft.PluginError, match=expected):
        make()
