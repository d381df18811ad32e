"""Straight-line wrappers that unwrap tensor subclasses for a compiled graph, and wrap its results.

Every index, attribute name and type is fixed when the wrapper is written, so a call has no loop
and never asks a tensor for its layout.
"""

from __future__ import annotations

import fxgraft
from fxgraft.wrappers import Source, Spec
from fxgraft_subclass.inputs import write_flatten_inputs
from fxgraft_subclass.outputs import write_return
from fxgraft_subclass.writer import Writer

__all__: list[str] = []


@fxgraft.hookimpl
def codegen_wrapper(spec: Spec) -> Source | None:
    writer = Writer()
    if spec.kind == "forward":
        # A function of its own, whose locals are gone before the graph runs: the graph frees each
        # input after its last use, which only works if its list holds the last reference.
        write_flatten_inputs(writer, spec.inputs)
        writer.define("forward(args)")
        writer.line("outs = compiled_fn(flatten_inputs(args))")
        write_return(writer, spec.outputs, spec.saved)
    elif spec.kind == "unwrap":
        writer.define("unwrap(args)")
        writer.line("return list(args)")
    elif spec.kind == "wrap":
        writer.define("wrap(outs)")
        write_return(writer, spec.outputs, saved=0, gradients=True)
    else:
        return None  # a subclass that nobody takes over is written inline
    return writer.source()
