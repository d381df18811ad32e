import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fxgraft
from fxgraft.testing import Host, check_rewrite
from support.graphs import trace
from support.patterns import matches

ONES = [torch.ones(2, 2) for _ in range(4)]


def randn(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def end_to_end(fn, *inputs, **kwargs):
    """Compile with default options, compare with eager, and return the remarks and the code."""
    with fxgraft.record() as report:
        compiled = torch.compile(fn, backend="fxgraft", **kwargs)
        result, [code, *_] = run_and_get_code(compiled, *[x.clone() for x in inputs])
    torch.testing.assert_close(result, fn(*[x.clone() for x in inputs]), atol=1e-4, rtol=1e-4)
    return report.remarks, code.split("def call(")[1].split("return (")[0]


def kernels(code):
    return re.findall(r"^ *(?:extern_kernels\.)?(cpp_fused|\w*mm)\w*\(", code, re.MULTILINE)


def allocations(code):
    return code.count("empty_strided_cpu(")


def on_graph(fn, *inputs):
    gm = trace(fn, *inputs)
    return gm, Host("patterns").run(gm)


REPLACED = {
    "doubled_mm": lambda a, b: (m := a @ b) + m,
    "cat_slice_cat": lambda a, b: torch.cat([c := torch.cat([a, b], 1), c[:, :3]], 1),
    "addmm": lambda a, b: a @ b + b[0],
}


@pytest.mark.parametrize("rule", REPLACED)
def test_a_replacement_gives_eagers_values(rule):
    remarks = check_rewrite(Host("patterns"), REPLACED[rule], *randn((20, 20), (20, 20)))
    assert matches(remarks, rule) == 1


@pytest.mark.seam
@pytest.mark.parametrize("dynamic", [False, True])
def test_mm_plus_mm_is_one_call_into_one_buffer(dynamic):
    inputs = randn((20, 24), (32, 24), (20, 40), (40, 32))
    remarks, code = end_to_end(lambda a, b, c, d: a @ b.T + c @ d, *inputs, dynamic=dynamic)
    assert [remark.message for remark in remarks] == ["mm_plus_mm: 1 match, 3 nodes replaced"]
    assert (kernels(code), allocations(code)) == (["_mm_plus_mm"], 1)


@pytest.mark.parametrize("join", [torch.add, lambda a, b: b + a, lambda *pair: torch.cat(pair)])
def test_a_product_is_not_put_off_past_other_layers_while_it_holds_large_operands(join):
    def model(x, w):
        early = x.sin().T @ x.cos()
        for _ in range(3):
            x = (x @ w).tanh()
        return join(early, x.T @ x)

    gm, remarks = on_graph(model, *randn((64, 4), (4, 4)))
    [sin] = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    [early] = next(iter(sin.users)).users
    assert early < gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)[0]
    assert matches(remarks) == matches(remarks, "addmm")


def test_mm_plus_mm_fires_in_a_backward():
    def model(x, a, b):
        return (x @ a) * (x @ b)

    inputs = [t.requires_grad_() for t in randn((20, 24), (24, 32), (24, 32))]
    with fxgraft.record() as report:
        loss = torch.compile(model, backend="fxgraft")(*inputs).sum()
        found = torch.autograd.grad(loss, inputs)
    expected = torch.autograd.grad(model(*inputs).sum(), inputs)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    assert [(r.phase, r.data["pattern"]) for r in report.remarks] == [("backward", "mm_plus_mm")]


@pytest.mark.parametrize(("dim", "dynamic"), [(0, False), (1, False), (-1, True)])
@pytest.mark.parametrize("op", ["mm", "addmm"])
def test_a_cat_of_products_writes_each_into_its_slice(op, dim, dynamic):
    def model(x, a, b, bias):
        return torch.cat([F.linear(x, w, bias if op == "addmm" else None) for w in (a, b, a)], dim)

    remarks, code = end_to_end(model, *randn((20, 24), (32, 24), (32, 24), 32), dynamic=dynamic)
    assert matches(remarks) == matches(remarks, f"cat_{op}") == 1
    assert (kernels(code), allocations(code)) == ([op] * 3, 1)


def cat_slice_cat(end, start=None):
    def model(a, b):
        c = torch.cat([a, b], 1)
        return torch.cat([c, c[:, start:end]], 1)

    return model


def test_cat_slice_cat_becomes_one_cat():
    remarks, code = end_to_end(cat_slice_cat(3), *randn((4, 5), (4, 6)))
    assert matches(remarks, "cat_slice_cat") == allocations(code) == 1


def test_a_size_that_is_saved_for_the_backward_keeps_no_op_alive():
    def model(a, b):
        c = torch.cat([a, b], 1)
        return torch.cat([c, c[:, :2]], 1)

    inputs = [t.requires_grad_() for t in randn((4, 5), (4, 6))]
    remarks, code = end_to_end(model, *inputs, dynamic=True)
    assert matches(remarks, "cat_slice_cat") == allocations(code) == 1


@pytest.mark.parametrize(
    ("start", "end", "cats"),
    [(None, 2, 1), (None, -3, 1), (1, 2, 1), (None, 3, 2), (None, -1, 2), (-1, None, 2)],
)
def test_cat_slice_cat_folds_only_a_slice_of_the_first_input(start, end, cats):
    a, b = torch.tensor([[1, 2]]), torch.tensor([[3.0, 4.0]])
    gm, _ = on_graph(cat_slice_cat(end, start), a, b)
    assert gm.code.count("cat.default") == cats
    torch.testing.assert_close(gm(a, b), cat_slice_cat(end, start)(a, b))


def test_a_negative_end_past_the_first_input_is_left_alone():
    compiled = torch.compile(cat_slice_cat(-1), backend="fxgraft")
    result = compiled(torch.tensor([[1, 2]]), torch.tensor([[3, 4]]))
    assert result.tolist() == [[1, 2, 3, 4, 1, 2, 3]]


def test_a_product_takes_its_addend_on_either_side_as_a_bias():
    def model(a, b, row, full):
        return a @ b + row, full + (a @ b.T)

    remarks, code = end_to_end(model, *randn((20, 24), (24, 24), 24, (20, 24)))
    assert matches(remarks, "addmm") == 2 and kernels(code) == ["addmm"] * 2


def test_a_product_that_is_used_twice_is_computed_once():
    def model(a, b):
        m, n = a @ b, b @ a
        return m + m, torch.cat([n, n])

    remarks, code = end_to_end(model, *randn((24, 24), (24, 24)))
    assert [name for name in kernels(code) if "mm" in name] == ["mm", "mm"]
    assert matches(remarks) == matches(remarks, "doubled_mm")


BF16 = {"dtype": torch.bfloat16}


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (lambda a, b: a @ b + 1, randn((2, 2), (2, 2))),
        (lambda a, b, c: a @ b + c, randn((2, 2), (2, 2), (3, 2, 2))),
        (lambda a, b, c: a @ b + c, randn((1, 2), (2, 2), (3, 2))),
        (lambda a, b, c: a @ b + c, [*randn((2, 2), (2, 2), **BF16), *randn((2, 2))]),
        (lambda a, b, c: a @ b + c, [ONES[0].long(), ONES[1].long(), ONES[2] / 2]),
        (lambda a, b, c: torch.bmm(a, b) + c, randn(*[(3, 2, 2)] * 3)),
        (lambda a, b, c, d: a @ b + c @ d, randn((1, 2), (2, 5), (3, 2), (2, 5))),
        (lambda a, b, c, d: a @ b + c @ d, [*randn((2, 2), (2, 2), **BF16), *ONES[:2]]),
        (lambda a, b: torch.cat([a @ a, b @ b]), [*randn((2, 2), **BF16), ONES[0]]),
        (lambda a, b: torch.cat([m := a @ b, m]), ONES[:2]),
        (lambda a, b, c: ((m := a @ b) + c, m), ONES[:3]),
    ],
)
def test_what_only_looks_like_a_fusion_is_left_alone(fn, inputs):
    gm, remarks = on_graph(fn, *inputs)
    assert gm.code == trace(fn, *inputs).code
    assert {remark.status for remark in remarks} <= {"declined"}


def test_a_product_is_not_moved_past_a_write_to_its_operand():
    def model(a, b, c):
        m = a @ b
        a.add_(1)
        return m + c

    gm, [remark] = on_graph(model, *ONES[:3])
    assert "add_ changes an input of the mm in place" in remark.message
    for run in (gm, torch.compile(model, backend="fxgraft")):
        assert run(*[x.clone() for x in ONES[:3]]).tolist() == [[3, 3], [3, 3]]


def test_the_rules_are_silent_where_they_have_nothing_to_do():
    assert on_graph(lambda a, b: torch.cat([(a @ b).relu() + a, b]), *ONES[:2])[1] == []


@pytest.mark.parametrize(("inner", "rule"), [(24, "mm_plus_mm"), (40, "addmm")])
def test_on_a_gpu_the_template_takes_equal_inner_sizes_only(inner, rule):
    with torch._subclasses.FakeTensorMode():
        shapes = (20, 24), (24, 32), (20, inner), (inner, 32)
        inputs = [torch.empty(shape, device="cuda") for shape in shapes]
    _, remarks = on_graph(lambda a, b, c, d: torch.mm(a, b).add(torch.mm(c, d)), *inputs)
    assert matches(remarks) == matches(remarks, rule) == 1
