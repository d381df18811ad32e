"""How the host asks ``codegen_wrapper``, checks the answers and reports them."""

import linecache
import logging

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.drivers.wrappers import generate
from fxgraft.testing import check_wrapper, plugin
from fxgraft.testing.reference import reference_wrapper
from fxgraft.wrappers import Plain, Source, Spec, Subclass
from support.subclasses import Named, assert_same, generated, two, two_layout

SPEC = Spec("forward", (two_layout(),), (two_layout(),))
has_backward_seam = torch.__version__ >= "2.13"


def ask(*plugins, only=("subclass",), spec=SPEC, **options):
    host = Host({"only": only, "plugins": plugins} | options)
    return generate(host, spec, "forward", compiled_fn=lambda flat: flat), host.journal.remarks


def summary(remarks):
    return [(remark.plugin, remark.status, remark.data.get("kind")) for remark in remarks]


def two_tensor_code(spec):
    """Takes over TwoTensor alone."""
    if spec.subclass is None or spec.subclass.type is not TwoTensor:
        return None
    if spec.kind == "flatten":
        dims = [f"x.size({dim})" for dim in spec.subclass.symbolic_sizes]
        dims += [f"x.stride({dim})" for dim in spec.subclass.symbolic_strides]
        return Source(f"def flatten(x): return x.a, x.b, {', '.join(dims)}")
    text = """
        def rebuild(a, b, size, stride):
            result = make(TwoTensor, size, stride, dtype=a.dtype)
            result.a, result.b, result.by_plugin = a, b, True
            return result
    """
    return Source(text, {"make": torch.Tensor._make_wrapper_subclass, "TwoTensor": TwoTensor})


FAST_TWO = plugin("fast_two", codegen_wrapper=two_tensor_code)


def test_the_built_ins_wrappers_agree_with_the_reference_loop_forward_and_backward(fxgraft_host):
    def fn(x, plain):
        return (x * plain).sin(), plain.cos()

    x, plain = two(3, 4, depth=2).requires_grad_(), torch.randn(4)
    check_wrapper(fxgraft_host("subclass"), fn, x, plain)


def test_a_plugin_takes_over_its_own_type_and_leaves_the_rest(ran, report):
    def fn(x, other):
        return x.sin(), other.cos()

    def step(fn):
        outputs = fn(x, other)
        return *outputs, *torch.autograd.grad(outputs[0], x, x.detach())

    x, other = two(3).requires_grad_(), Named({"p": two(3), "q": two(3)})
    options = {"only": ["subclass"], "plugins": [FAST_TWO]}
    fast = torch.compile(fn, backend="fxgraft", options=options)
    assert_same(step(fast), step(fn))
    (y, z, grad), wrappers = ran(step, fast)
    assert y.by_plugin and z.p.by_plugin and hasattr(grad, "by_plugin") == has_backward_seam
    assert wrappers >= {"fast_two flatten", "fast_two rebuild", "subclass forward"}
    assert summary(report.remarks)[:3] == [
        ("fast_two", "applied", "flatten"),
        ("fast_two", "applied", "rebuild"),
        ("subclass", "applied", "forward"),
    ]


def test_a_plugins_code_covers_one_level_with_its_symbolic_sizes():
    inner = two_layout(Plain(symbolic_sizes=(1,)), size=(None, 3), stride=(None, 1))
    layout = two_layout(inner, size=(2, None), stride=(3, 1))
    spec, seen = Spec("forward", (layout,), (layout,)), []

    def graph(flat):
        seen.append(flat)
        return flat

    x = two(2, 3, depth=2)
    [y], _ = generated(spec, graph, [FAST_TWO])([x]), reference_wrapper(spec, graph)([x])
    assert_same(y, x)
    assert seen[0] == seen[1] and y.by_plugin and y.b.by_plugin
    with pytest.raises(TypeError, match="input 0 is a Tensor"):
        generated(spec, graph, [FAST_TWO])([torch.ones(2, 3)])


def test_a_plugin_writes_the_whole_wrapper_with_the_built_in_disabled(ran):
    def whole(spec):
        if spec.kind == "forward":
            text = "def forward(args): return loop(spec, compiled_fn)(args)"
            return Source(text, {"loop": reference_wrapper, "spec": spec})

    def step(fn):
        return torch.autograd.grad(fn(x), x, x.detach())

    x = two(3).requires_grad_()
    options = {"only": [], "plugins": [plugin("loop", codegen_wrapper=whole)]}
    fast = torch.compile(torch.sin, backend="fxgraft", options=options)
    assert_same(step(fast), step(torch.sin))
    assert ran(fast, x)[1] == {"loop forward"}
    assert ran(step, fast)[1] == {"loop forward", "torch"}


def test_code_for_one_type_is_declined_when_nobody_writes_the_wrapper():
    code, remarks = ask(FAST_TWO, only=[])
    assert code is None and summary(remarks) == [("fast_two", "declined", None)] * 2


def test_a_refusal_leaves_the_wrapper_to_torch(ran, report):
    refuser = plugin("refuser", codegen_wrapper=lambda: fxgraft.Refuse("not today"))
    options = {"only": ["subclass"], "plugins": [refuser]}
    fast, x = torch.compile(torch.sin, backend="fxgraft", options=options), two(3)
    assert_same(fast(x), x.sin())
    assert ran(fast, x)[1] == {"torch"}
    assert [(r.plugin, r.status, r.message) for r in report.remarks] == [
        ("refuser", "declined", "not today")
    ]


BAD_ANSWERS = {
    "returned False": lambda: False,
    "not a wrappers.Source": lambda: "def forward(args): pass",
    "Source takes a string": lambda: Source(None),
    "SyntaxError": lambda: Source("def forward(args:"),
    "ZeroDivisionError": lambda: Source("1 / 0"),
    r"does not define the function forward\(\)": lambda: Source("def other(args): pass"),
    "must take 1 positional": lambda: Source("def forward(): pass"),
    "uses helper, which": lambda: Source("def forward(args): return [helper(x) for x in args]"),
}


@pytest.mark.parametrize("message", BAD_ANSWERS)
def test_a_bad_answer_fails_its_plugin_and_the_next_one_is_asked(message):
    def answer(spec):
        return BAD_ANSWERS[message]() if spec.kind == "forward" else two_tensor_code(spec)

    bad = plugin("bad", codegen_wrapper=answer)
    with pytest.warns(fxgraft.PluginWarning, match=f"bad failed: codegen_wrapper.*{message}"):
        code, remarks = ask(bad)
    assert summary(remarks) == [("bad", "failed", None), ("subclass", "applied", "forward")]
    x = two(2)
    [y] = code.function([x])
    assert_same(y, x)
    assert not hasattr(y, "by_plugin")
    with pytest.raises(fxgraft.PluginError, match=message):
        ask(bad, on_error="raise")


def test_a_rebuild_must_take_each_part():
    def answer(spec):
        return Source("def rebuild(a, b): pass") if spec.kind == "rebuild" else None

    with pytest.raises(fxgraft.PluginError, match="must take 4 positional arguments"):
        ask(plugin("bad", codegen_wrapper=answer), on_error="raise")


def test_a_source_may_import_and_keep_globals_of_its_own():
    text = """
        import operator

        def forward(args):
            global last
            last = operator.itemgetter(0)(args)
            return (last, *[len(x) for x in args])
    """
    own = plugin("own", codegen_wrapper=lambda spec: None if spec.subclass else Source(text))
    assert ask(own, on_error="raise")[0].function(["ab"]) == ("ab", 2)


def test_the_source_is_in_linecache_the_report_and_the_structured_log():
    records, handler = [], logging.Handler()
    handler.emit = records.append
    log = logging.getLogger("torch.__trace")
    log.addHandler(handler)
    try:
        code, [remark] = ask()
    finally:
        log.removeHandler(handler)
    filename = code.function.__code__.co_filename
    linecache.checkcache()
    assert filename.startswith("<fxgraft") and filename == remark.data["filename"]
    assert "".join(linecache.getlines(filename)) == remark.data["source"]
    assert "def forward(args):" in remark.data["source"] and "TwoTensor" in remark.message
    [record] = [record for record in records if "artifact" in record.metadata]
    assert record.metadata["artifact"]["name"] == "fxgraft_forward_wrapper"
    assert record.payload == remark.data["source"]


def test_the_width_of_a_layout_counts_its_flat_values():
    part = Plain(symbolic_sizes=(0, 1), symbolic_strides=(0,))
    layout = Subclass(type=Named, parts={"x": part}, size=(None, -1), stride=(None, 1))
    assert (part.width, layout.width, two_layout(layout).width) == (4, 6, 12)
