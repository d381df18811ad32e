"""Lets a backward that is compiled before its first call still write over what is saved for it.

Left to itself, torch looks at the first call: under ``retain_graph=True`` it compiles a backward
that spares the saved tensors, and any other refuses such a call. This code decides at each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxgraft.graph.values import tensors_in


def can_decide_at_each_call(captured: GraphModule, patches: Mapping[str, Any]) -> bool:
    """Not in a wrapper in C++. Nor with subclasses, whose metadata no compiler gets to see."""
    from torch._inductor import config

    values = tensors_in([node.meta.get("example_value") for node in captured.graph.nodes])
    has_subclasses = any(map(is_traceable_wrapper_subclass, values))
    return not (patches.get("cpp_wrapper", config.cpp_wrapper) or has_subclasses)


def spare_if_retained(wrapper: Any) -> None:
    """Before the wrapper's lines become code. Each saved tensor that it reuses may be copied."""
    from torch._inductor import ir
    from torch._inductor.codegen.wrapper import ReuseLine

    lines = []
    for line in wrapper.lines:
        if isinstance(line, ReuseLine) and isinstance(line.node, ir.DonatedBuffer):
            lines.append(f"from {__name__} import own")
            lines.append(f"{line.node.get_name()} = own({line.node.get_name()})")
        lines.append(line)
    wrapper.lines[:] = lines


def own(saved: torch.Tensor) -> torch.Tensor:
    """Cached code calls this, so it must stay where it is."""
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        return saved
    copy = saved.new_empty(0).set_(saved.untyped_storage().clone())
    return copy.as_strided(saved.shape, saved.stride(), saved.storage_offset())


def allow_retaining() -> None:
    """Once such a backward is compiled, tell AOTAutograd that it has nothing to refuse."""
    if metadata := TracingContext.get().fw_metadata:
        metadata.bw_donated_idxs = []
