"""Keeps a kernel's write to an input behind every read of that input, on an older torch.

When Inductor's C++ backend reshapes a loop in order to fuse it, torch 2.11 forgets that loop's
ordering edges. A chunk's gradient could then replace logits that a ``gather`` has yet to read.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch


def writes_kept_in_order() -> contextlib.AbstractContextManager[Any]:
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    from unittest import mock

    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode

    reshape = SchedulerNode.recompute_size_and_body

    def reshape_with_edges(node: Any, *args: Any, **kwargs: Any) -> None:
        edges = [edge for edge in node.read_writes.reads if not isinstance(edge, MemoryDep)]
        reshape(node, *args, **kwargs)
        for edge in edges:
            node.add_fake_dep(edge)
        node.update_mutated_names(node.mutation_renames)

    return mock.patch.object(SchedulerNode, "recompute_size_and_body", reshape_with_edges)
