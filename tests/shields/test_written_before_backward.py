import gc
import uuid
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxgraft
from support.shields import NEEDS_EVERY_SHIELD, assert_right, shielded

REFUSED = "modified by an inplace operation"


def product(x, w):
    return (x @ w).sum()


def inputs():
    return torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)


def write_between(fn):
    x, w = inputs()
    out = fn(x, w)
    x.fill_(7)
    out.backward()
    return w.grad


@pytest.mark.seam
def test_a_write_to_what_eager_has_saved_raises():
    with pytest.raises(RuntimeError, match=REFUSED):
        write_between(product)
    with fxgraft.record() as report, pytest.raises(RuntimeError, match=f"{REFUSED}.*{__file__}"):
        write_between(shielded()(product))
    assert [(r.status, r.stage) for r in report.remarks if r.plugin == "shields"] == [
        ("applied", "run")
    ]
    if torch.__version__.startswith(NEEDS_EVERY_SHIELD):
        assert write_between(torch.compile(product)).eq(21).all()


def test_it_raises_after_a_cache_hit_too(graph_caches):
    options = {"reproducer_dir": uuid.uuid4().hex}  # in the key, so the first compile misses
    for _ in range(2):
        torch.compiler.reset()
        compiled = shielded(**options)(product)
        compiled(*inputs()).backward()  # torch 2.11 stores an entry only after a backward
        with pytest.raises(RuntimeError, match=REFUSED):
            write_between(compiled)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]


def test_a_write_to_a_saved_output_raises():
    x, w = inputs()
    h, out = shielded()(lambda x, w: (h := x @ w, (h.T @ w).sum()))(x, w)
    h.mul_(2)
    with pytest.raises(RuntimeError, match=REFUSED):
        out.backward()


def test_a_write_through_another_view_raises_in_a_second_backward():
    (_, w), rows = inputs(), torch.randn(6, 3)
    out = shielded()(product)(rows[:3], w)
    out.backward(retain_graph=True)
    rows.zero_()
    with pytest.raises(RuntimeError, match=REFUSED):
        out.backward()


def centred(write):
    def program(compile_):
        centre, w = inputs()
        out = compile_(lambda centre, w: ((centre.T * 2 + 1) * w).sum())(centre, w)
        write(centre)
        out.backward()
        return w.grad

    return program


def test_a_small_input_that_eager_does_not_read_again_may_be_written():
    assert assert_right(centred(lambda centre: centre.fill_(7)))


def test_also_through_data():
    assert_right(centred(lambda centre: centre.data.fill_(7)))
    if torch.__version__.startswith(NEEDS_EVERY_SHIELD):
        with pytest.raises(AssertionError, match="not close"):
            assert_right(centred(lambda centre: centre.data.fill_(7)), disable=["shields"])


def test_a_large_one_is_not_copied_and_the_write_is_refused():
    x, w = torch.randn(512, 512), torch.randn(512, 512, requires_grad=True)
    out = shielded()(lambda x, w: ((x.T * 2 + 1) * w).sum())(x, w)
    x.fill_(7)
    with pytest.raises(RuntimeError, match=REFUSED):
        out.backward()


def test_the_backward_lets_go_of_the_input():
    x, w = inputs()
    out, alive = shielded()(product)(x, w), weakref.ref(x)
    del x
    out.backward()
    gc.collect()
    assert alive() is None and out.grad_fn is not None


def test_inside_a_checkpoint_and_under_compiled_autograd():
    def program(compile_):
        (x, w), fn = inputs(), compile_(lambda x, w: (x @ w).sin())
        checkpoint(fn, x, w, use_reentrant=False).sum().backward()
        out = fn(x, w).sum()
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="eager", fullgraph=True)
        ):
            out.backward()
        return w.grad

    assert not assert_right(program)
