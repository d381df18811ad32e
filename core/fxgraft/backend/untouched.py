"""Traces a captured graph as if no plugin had touched it, for ``explain`` to measure."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule


class _Traced(BaseException):
    pass


def _stop(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    raise _Traced(gm)


def joint_graph(captured: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    """None if autograd cannot trace it, which may be why a plugin rewrites it."""
    trace = aot_autograd(
        fw_compiler=_stop,
        partition_fn=_stop,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    try:
        with contextlib.suppress(Exception):
            trace(captured, list(inputs))
    except _Traced as traced:
        return traced.args[0]
    return None
