"""Tensor subclasses and their layouts, for the tests and the benchmark."""

import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.drivers.wrappers import generate
from fxgraft.wrappers import Plain, Subclass


def generated(spec, compiled_fn=None, plugins=()):
    """The function that the host makes of the built-in's answer to ``spec``."""
    host = Host({"only": ["subclass"], "plugins": plugins, "on_error": "raise"})
    return generate(host, spec, "forward", compiled_fn=compiled_fn).function


def two(*size, depth=1):
    if depth == 0:
        return torch.randn(size)
    return TwoTensor(two(*size, depth=depth - 1), two(*size, depth=depth - 1))


def two_layout(part=Plain(), size=(2,), stride=(1,), **fields):  # noqa: B008
    return Subclass(
        type=TwoTensor, parts={"a": part, "b": part}, size=size, stride=stride, **fields
    )


def assert_same(actual, expected, **tolerances):
    """Types, sizes and values agree, down through every level of subclass."""
    if isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, **tolerances)
        return
    assert type(actual) is type(expected) or not isinstance(expected, torch.Tensor)
    if hasattr(expected, "__tensor_flatten__"):
        assert actual.shape == expected.shape
        for name in expected.__tensor_flatten__()[0]:
            assert_same(getattr(actual, name), getattr(expected, name), **tolerances)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, **tolerances)
    else:
        assert actual == expected


class Named(torch.Tensor):
    """Runs each op on every tensor that it holds, under any attribute names."""

    @staticmethod
    def __new__(cls, parts, size=None, stride=None):
        first = next(iter(parts.values()))
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            first.shape if size is None else size,
            strides=first.stride() if stride is None else stride,
            dtype=first.dtype,
        )
        vars(self).update(parts, part_names=list(parts))
        return self

    def __repr__(self):
        return f"Named({self.part_names})"

    def _stable_hash_for_caching(self):
        return f"{self.part_names} {self.shape} {self.stride()} {self.dtype} {self.requires_grad}"

    def __tensor_flatten__(self):
        return self.part_names, None

    @staticmethod
    def __tensor_unflatten__(parts, metadata, size, stride):
        return Named(parts, size, stride)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        def run(name):
            return op(*tree_map_only(Named, lambda x: getattr(x, name), args), **kwargs or {})

        first = next(arg for arg in args if isinstance(arg, Named))
        return Named({name: run(name) for name in first.part_names})
