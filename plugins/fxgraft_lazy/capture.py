"""What happens when a lazy tensor enters a function that Dynamo compiles."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft_lazy import calls, internals
from fxgraft_lazy.handles import Handle, plain
from fxgraft_lazy.record import instances, replaced
from fxgraft_lazy.results import compute

_HEAVY = re.compile(r"(bi)?linear|matmul|(b?add|b|addb|baddb)?mm|conv.*d|.*attention|einsum")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@torch.compiler.assume_constant_result
def route() -> str:
    """How the graph that is being captured gets at a lazy tensor.

    "graph": it takes the tensor as it is, and fxgraft hands it to ``run_graph``. Any other backend
    needs memory to read. "break": each use stays outside the graph. "store": where a break would
    be an error, the graph takes the computed tensor.
    """
    is_ours = getattr(internals.running_backend(), "__module__", "").startswith("fxgraft.backend")
    if is_ours and not internals.is_in_ddp():
        return "graph"
    return "store" if internals.forbids_graph_breaks() else "break"


@torch.compiler.assume_constant_result
def is_metadata(function: Any) -> bool:
    return calls.is_metadata(function)


class Stored:
    """The attribute that holds the computed tensor. Dynamo reads it anew before each call."""

    def __get__(self, handle: Any, owner: type) -> Any:
        return self if handle is None else _store_for_graph(handle)


@torch.compiler.disable
def _store_for_graph(handle: Handle) -> torch.Tensor:
    with internals.outside_the_compile():
        compute([handle], "a graph of another backend, with fullgraph=True")
        with internals.without_dispatch_modes():
            return plain(handle)


def stored(kind: type[Any], arguments: Any) -> Any:
    return internals.tree_map(lambda x: x._stored if isinstance(x, kind) else x, arguments)


def run_graph(gm: GraphModule, compile_it: Callable[[], Any]) -> Callable[..., Any]:
    """A loss runs call by call, and so lands in the record, to be compiled with its matmul."""
    if (obstacle := _obstacle(gm)) is None:

        def record(*args: Any) -> Any:
            with internals.with_overrides():  # Dynamo turns it off around a graph
                return gm.forward(*args)

        return record
    compiled = compile_it()

    def run(*args: Any) -> Any:
        compute(instances(Handle, args), obstacle)
        return compiled(*replaced(Handle, plain, args))

    return run


def _obstacle(gm: GraphModule) -> str | None:
    """Why the graph must be compiled as it stands, for which it needs computed logits."""
    for node in gm.graph.nodes:
        name = str(getattr(node.target, "__name__", node.target))
        if isinstance(node.target, internals.HigherOrderOp):
            return f"a graph with a {name}"
        if node.op.startswith("call") and _HEAVY.fullmatch(name.partition(".")[0]):
            return f"a graph with a {name} of its own"
        kind = node.type if node.op == "placeholder" and isinstance(node.type, type) else object
        if issubclass(kind, torch.Tensor) and not (kind in _PLAIN or issubclass(kind, Handle)):
            return f"a graph that also takes a {kind.__name__}"  # whose overrides are inlined
    return None
