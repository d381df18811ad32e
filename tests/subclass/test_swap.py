"""The swap inside AOTAutograd: whom it touches, and what it makes of torch's metadata."""

import dataclasses
import threading
import types

import pytest
import torch
from functorch.compile import aot_function, nop
from torch._functorch._aot_autograd import runtime_wrappers, schemas
from torch._functorch._aot_autograd.subclass_utils import create_subclass_meta
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

import fxgraft
from fxgraft.backend import scopes
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.backend.subclass_layouts import forward_spec
from fxgraft.backend.subclass_outputs import complete_outputs
from fxgraft.testing import plugin
from fxgraft.wrappers import Plain, Spec
from support.subclasses import assert_same, two, two_layout

Wrapper = runtime_wrappers.AOTDispatchSubclassWrapper
STOCK = Wrapper.post_compile
ONLY = {"only": ["subclass"]}


def traced(**fields):
    """torch's metadata for a graph from a TwoTensor and a tensor to the same."""
    with FakeTensorMode():
        values = [two(2), torch.ones(2)]
        inputs, outputs = create_subclass_meta(values), create_subclass_meta(values)
    for meta in (inputs[0], outputs[0]):
        meta.make_runtime_safe()
    defaults = {"num_outputs_rng_offset": 0}
    if not any(name in fields for name in ("act_input_indices", "act_input_paths")):
        defaults |= {"act_input_indices": [], "act_input_paths": []}
    return types.SimpleNamespace(
        subclass_inp_meta=inputs, subclass_fw_graph_out_meta=outputs, **defaults | fields
    )


def post_compile(metadata, graph=lambda flat: flat, saved=None, **options):
    with scopes.compiling(Host(ONLY | options), {}):
        wrapper = Wrapper(False, None, schemas.SubclassMeta(), saved)
        return wrapper.post_compile(graph, None, runtime_metadata=metadata)


def is_ours(function):
    return function.__code__.co_filename.startswith("<fxgraft")


@pytest.mark.seam
def test_a_plain_compile_afterwards_or_without_the_plugin_gets_torchs_wrapper(ran):
    x = two(3)
    for wrappers, kwargs in [
        ({"subclass forward"}, {"backend": "fxgraft", "options": ONLY}),
        ({"torch"}, {}),
        ({"torch"}, {"backend": "fxgraft", "options": {"only": []}}),
    ]:
        torch.compiler.reset()
        fast = torch.compile(torch.sin, **kwargs)
        assert_same(fast(x), x.sin())
        assert ran(fast, x)[1] == wrappers and Wrapper.post_compile is STOCK


def test_other_compiles_during_ours_get_torchs_wrapper(ran):
    x, others = two(3), []

    def compile_other():
        # Dynamo's lock holds a second thread back, so this one enters at AOTAutograd.
        others.append(aot_function(lambda x: x.cos(), nop))
        others[-1](x)

    def meanwhile(spec):
        if spec.kind != "forward":
            return
        assert Wrapper.post_compile is not STOCK
        thread = threading.Thread(target=compile_other)
        thread.start()
        thread.join()
        with torch._guards.tracing(None), unset_fake_temporarily():
            compile_other()

    options = ONLY | {"plugins": [plugin("meanwhile", codegen_wrapper=meanwhile)]}
    fast = torch.compile(torch.sin, backend="fxgraft", options=options)
    fast(x)
    assert [ran(fn, x)[1] for fn in (*others, fast)] == [{"torch"}, {"torch"}, {"subclass forward"}]


def test_the_swap_lasts_until_the_last_of_two_threads_is_done(ran):
    entered, left, results = threading.Event(), threading.Event(), []
    metadata = traced()

    def second():
        with scopes.compiling(Host(ONLY), {}):
            entered.set()
            left.wait()
            wrapper = Wrapper(False, None, schemas.SubclassMeta(), None)
            results.append(wrapper.post_compile(len, None, runtime_metadata=metadata))

    thread = threading.Thread(target=second)
    with scopes.compiling(Host(ONLY), {}):
        thread.start()
        entered.wait()
    x = two(3)
    try:
        plain = torch.compile(torch.sin, backend="aot_eager")
        plain(x)
    finally:
        left.set()
        thread.join()
    assert ran(plain, x)[1] == {"torch"}
    assert is_ours(results[0]) and Wrapper.post_compile is STOCK


def test_a_compile_that_raises_undoes_the_swap():
    with pytest.raises(fxgraft.PluginError):
        post_compile(traced(), plugins=[plugin("p", codegen_wrapper=lambda: 1)], on_error="raise")
    assert Wrapper.post_compile is STOCK


def test_a_graph_with_no_subclass_asks_nobody(report):
    asked = []
    options = ONLY | {"plugins": [plugin("p", codegen_wrapper=lambda spec: asked.append(spec))]}
    torch.compile(torch.sin, backend="fxgraft", options=options)(torch.ones(3))
    assert not asked and not [remark for remark in report.remarks if remark.stage == "wrapper"]


def test_the_wrapper_keeps_the_compiled_functions_attributes():
    def graph(flat):
        return flat

    graph._fx_graph_cache_key = "key"
    wrapper = post_compile(traced(), graph)
    assert is_ours(wrapper) and wrapper._boxed_call
    assert (wrapper._fx_graph_cache_key, wrapper.__wrapped__) == ("key", graph)


def test_rng_state_goes_in_and_its_new_offset_comes_out_before_the_saved_values():
    x, plain = two(2), torch.ones(2)
    wrapper = post_compile(traced(num_outputs_rng_offset=1), saved=1)
    assert_same(wrapper([x, plain, "offset", "saved"]), (x, plain, "offset", "saved"))


def test_async_collectives_are_found_under_both_conventions():
    old = forward_spec(traced(act_input_indices=[1]), None).inputs
    new = forward_spec(traced(act_input_paths=[(0, ("b",)), (1, ())]), None).inputs
    assert old[1].wait and new[1].wait
    assert [part.wait for layout in (old, new) for part in layout[0].parts.values()] == [
        *[False, False],
        *[False, True],
    ]


def test_the_sizes_of_inner_tensors_are_read_as_torch_2_14_gives_them():
    metadata = traced()
    meta = metadata.subclass_inp_meta[0]
    meta.attrs["a"].size_symbol_placeholders = (True,)
    meta.outer_size, meta.outer_size_from_attr, meta.arg_count = (None,), "a", 4
    x, seen = two(5), []
    post_compile(metadata, lambda flat: seen.extend(flat) or [x.a, x.b, None])([x, None])
    assert seen == [x.a, 5, x.b, 5, None]


@dataclasses.dataclass
class NewKind(schemas.PlainTensorMeta):
    pass


CHANGES = {
    "NewKind": lambda m: m.subclass_inp_meta[0].attrs.update(b=NewKind(1)),
    "SubclassCreationMeta.novelty": lambda m: vars(m.subclass_inp_meta[0]).update(novelty=1),
    "3 flat values": lambda m: vars(m.subclass_inp_meta[0]).update(arg_count=3),
    "num_outputs_rng_offset": lambda m: delattr(m, "num_outputs_rng_offset"),
}


@pytest.mark.parametrize("what", CHANGES)
def test_unknown_metadata_leaves_the_wrapper_to_torch_with_a_remark(what, report):
    metadata = traced()
    CHANGES[what](metadata)
    wrapper, inputs = post_compile(metadata), [two(2), torch.ones(2)]
    assert not is_ours(wrapper)
    assert_same(wrapper(list(inputs)), inputs)
    [remark] = report.remarks
    assert (remark.plugin, remark.status) == ("subclass", "declined")
    assert what in remark.message and "torch's own wrapper runs" in remark.message


def test_unknown_metadata_in_a_real_compile(monkeypatch, ran, report):
    monkeypatch.setattr(
        schemas.SubclassCreationMeta, "__post_init__", lambda self: vars(self).update(novelty=1)
    )

    def step(fn):
        return torch.autograd.grad(fn(x), x, x.detach())

    x, fast = two(3).requires_grad_(), torch.compile(torch.sin, backend="fxgraft", options=ONLY)
    assert_same(step(fast), step(torch.sin))
    assert ran(step, fast)[1] == {"torch"}
    phases = ["forward", "backward"][: 1 + (torch.__version__ >= "2.13")]
    assert [(r.status, r.phase) for r in report.remarks] == [("declined", p) for p in phases]


class TestSizesThatTheGraphLeavesOut:
    PART = Plain(symbolic_sizes=(0, 1))

    def call(self, layouts, outs, saved=0):
        namespace = {"compiled_fn": lambda flat: outs}
        complete_outputs(Spec("forward", outputs=layouts, saved=saved), namespace)
        return [x if isinstance(x, int) else "T" for x in namespace["compiled_fn"]([])]

    def test_are_read_from_the_inner_tensors(self):
        layout, t = two_layout(self.PART, (None, None), (5, 1), same_size=True), torch.ones(3, 5)
        outs = self.call((layout, Plain()), [t, 5, t, 5, 5, 42, 7], saved=1)
        assert outs == ["T", 3, 5, "T", 3, 5, 3, 5, 42, 7]

    def test_do_not_swallow_an_outer_size_that_only_the_graph_knows(self):
        sharded, t = two_layout(self.PART, (None, 5), (5, 1)), torch.ones(3, 5)
        outs = self.call((sharded, sharded), [t, t, 6, t, 3, 5, t, 3, 5, 6])
        assert outs == ["T", 3, 5, "T", 3, 5, 6] * 2

    def test_cost_nothing_after_the_first_call_of_a_complete_graph(self):
        def graph(flat):
            return [None] * 6

        namespace = {"compiled_fn": graph}
        complete_outputs(Spec("forward", outputs=(two_layout(self.PART),)), namespace)
        assert namespace["compiled_fn"]([]) == [None] * 6 and namespace["compiled_fn"] is graph
