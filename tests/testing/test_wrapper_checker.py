"""The checker of subclass wrappers passes sound code and catches each kind of wrong code."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from fxgraft.testing import Host, check_wrapper, plugin
from fxgraft.wrappers import Source

FORWARD = """
def forward(args):
    flat = [args[0].a, args[0].b]
    args.clear()
    return (TwoTensor(*compiled_fn(flat)),)
"""
REBUILD = "def rebuild(a, b, size, stride): return TwoTensor(a, b)"
FLATTEN = "def flatten(x): return x.a, x.b"


def writing(text, *others):
    def codegen_wrapper(spec):
        return Source(text, {"TwoTensor": TwoTensor}) if f"def {spec.kind}(" in text else None

    return Host(plugin("mine", codegen_wrapper=codegen_wrapper), *others)


def pair(grad=False):
    return TwoTensor(torch.randn(2, 3), torch.randn(2, 3)).requires_grad_(grad)


@pytest.mark.parametrize("others", [(), ("subclass",)])
@pytest.mark.parametrize("text", [FORWARD, REBUILD, FLATTEN])
def test_sound_code_passes(text, others):
    check_wrapper(writing(text, *others), torch.sin, pair())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FLATTEN.replace("x.a, x.b", "x.b, x.a"), "flat input 0 is off by"),
        (FLATTEN.replace("x.a,", "x.a.clone(),"), "another tensor, with equal values"),
        (FLATTEN.replace("x.b", "x.c"), "raises AttributeError"),
        (REBUILD.replace("(a, b)", "(a, a)"), r"result 0\.b is off by"),
        (REBUILD.replace("TwoTensor(a, b)", "a"), "is a Tensor, not a TwoTensor"),
        (REBUILD.replace("(a, b)", "(a, b, size, (1, 2))"), "the stride of result 0"),
        (FORWARD.replace("args.clear()", "pass"), "does not clear its list"),
        (FORWARD.replace("args.clear()", "compiled_fn(flat)"), "calls the graph 2 times"),
        ("", "writes no code"),
    ],
)
def test_wrong_code_is_caught(text, message):
    with pytest.raises(AssertionError, match=message):
        check_wrapper(writing(text), torch.sin, pair())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the backward has no seam before")
def test_the_wrapper_of_the_gradients_is_checked():
    text = "def wrap(outs): return (TwoTensor(outs[1], outs[0]),)"
    with pytest.raises(AssertionError, match="the wrap wrapper returns other values"):
        check_wrapper(writing(text), torch.sin, pair(grad=True))


def test_a_function_with_no_subclass_does_not_pass():
    with pytest.raises(AssertionError, match="no wrapper is needed"):
        check_wrapper(writing(REBUILD), torch.sin, torch.ones(3))
