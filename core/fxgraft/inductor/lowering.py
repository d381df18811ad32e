"""Hands rewrites to Inductor after autograd: as ops that it can lower, or as a lowering."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import ir
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fxgraft.errors import CompileError, PluginError
from fxgraft.graph.values import summary
from fxgraft.inductor.observers import is_observer

aten = torch.ops.aten


def trace_for_inductor(
    fn: Callable[..., Any], inputs: Sequence[Any], *, functional: bool = False
) -> Graph:
    """Trace ``fn`` on fake tensors to the ops that a post-grad graph holds."""
    traced = dispatch_functionalize(fn, FunctionalTensorMode()) if functional else fn
    with enable_python_dispatcher():
        graph = make_fx(lambda *args: traced(*args), select_decomp_table())(*inputs).graph
    for node in graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default  # Inductor chooses strides, so a view may not hold
    graph.eliminate_dead_code(lambda node: node.is_impure() or is_observer(node))
    return graph


def lowering_target(
    handler: Callable[..., Any],
    name: str,
    value: Any,
    fallback: Callable[..., Any],
    on_failure: Callable[[PluginError], None],
) -> Callable[..., Any]:
    """The target of a node with this ``value``, which Inductor lowers by calling ``handler``.

    By then it is too late to roll the graph back, so if that fails, ``fallback`` lowers the ops
    that were matched. It is given Inductor's way to lower one op, then the same arguments.
    """

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            result = handler(*args, **kwargs)
        except CompileError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise PluginError(f"the lowering {name!r} raised {problem}") from error
        if isinstance(value, torch.Tensor) and not _stands_for(result, value):
            is_ir = isinstance(result, ir.TensorBox)
            made = f"{result.get_dtype()}{list(result.get_size())}" if is_ir else repr(result)
            raise PluginError(f"the lowering {name!r} made {made} in place of {summary(value)}")
        return result

    def lower(*args: Any, **kwargs: Any) -> Any:
        # In the body of a higher-order op, the node is also run on tensors, for their metadata.
        if any(map(torch.is_tensor, pytree.tree_leaves((args, kwargs)))):
            return fallback(lambda op, args, kwargs: op(*args, **kwargs), args, kwargs)
        try:
            return checked(*args, **kwargs)
        except PluginError as error:
            on_failure(error)
            return fallback(V.graph.call_function, args, kwargs)

    lower.__name__ = lower.__qualname__ = "lower_" + re.sub(r"\W", "_", name)
    vars(lower)["_inductor_lowering_function"] = True
    vars(lower)["_inductor_lowering_output_metadata_fn"] = lambda *args, **kwargs: value
    return lower


def _stands_for(result: Any, value: torch.Tensor) -> bool:
    if not isinstance(result, ir.TensorBox) or result.get_dtype() != value.dtype:
        return False
    sizes = result.get_size()
    return len(sizes) == value.dim() and all(
        size == wanted for size, wanted in zip(sizes, value.shape) if type(wanted) is int
    )
