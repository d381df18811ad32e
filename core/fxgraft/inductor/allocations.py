"""Reads a timeline off the wrapper that Inductor generates: what it allocates and frees, and when.

A marker node gets hold of the graph's lowering. Once that has written its wrapper, each line that
allocates, reuses or deletes a buffer is set against the order of the kernels.
"""

from __future__ import annotations

import functools
import logging
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen import wrapper as lines
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from fxgraft.graph.boundary import position_of
from fxgraft.graph.facts import is_spared, is_tangent
from fxgraft.graph.lifetimes import Allocation, Sizer, Timeline
from fxgraft.inductor import donation, learned_sizes, workspaces
from fxgraft.inductor.gradients import output_of

_library = torch.library.Library("fxgraft", "FRAGMENT")
_library.define("record_allocations() -> ()")
_library.impl("record_allocations", lambda: None, "CompositeExplicitAutograd")
_MARKER = has_side_effect(torch.ops.fxgraft.record_allocations.default)
_CUDA_BLOCK = 512


@dataclass
class Recording:
    done: Callable[[Timeline], None]
    """Called before the code is compiled, and while a cache entry can still take data."""
    outputs: Sequence[Sequence[str]]
    """The names of each output."""
    is_backward: bool
    room: int | None = None
    """A library call whose operands take more than this is not tried out for its workspace."""
    is_dry: bool = False
    """Whether to leave the code uncompiled. It cannot run then."""


_recordings: weakref.WeakKeyDictionary[Node, Recording] = weakref.WeakKeyDictionary()


def record(graph: Graph, recording: Recording) -> None:
    """From the last pass before ``graph`` is lowered."""
    with graph.inserting_before(graph.output_node()):
        marker = graph.call_function(_MARKER)
    marker.meta["val"], _recordings[marker] = None, recording


@register_lowering(_MARKER, type_promotion_kind=None)
def _attach() -> None:
    lowering: Any = V.graph
    if (recording := _recordings.pop(lowering.current_node, None)) is None:
        return
    begin, codegen = lowering.init_wrapper_code, lowering.codegen
    wrappers: list[Any] = []  # each partition of a CUDA graph has one of its own

    def begin_and_note(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        wrappers.append(wrapper := lowering.wrapper_code)
        generate, is_outermost = wrapper.generate, len(wrappers) == 1

        def add_lines_and_generate(*args: Any, **kwargs: Any) -> Any:
            donation.spare_if_retained(wrapper)
            if is_outermost and lowering.bound_unbacked_symbols and not recording.is_backward:
                learned_sizes.report_from(wrapper)
            return generate(*args, **kwargs)

        if not lowering.cpp_wrapper:
            wrapper.generate = add_lines_and_generate

    def codegen_and_read() -> Any:
        wrappers.clear()
        code = codegen()
        try:
            timeline = _Reader(lowering, wrappers, recording).timeline()
        except Exception:  # as on a torch whose IR has changed; the remark then says "estimated"
            logging.getLogger("fxgraft").warning("cannot read the generated code", exc_info=True)
        else:
            recording.done(timeline)
        return code

    lowering.init_wrapper_code, lowering.codegen = begin_and_note, codegen_and_read
    if recording.is_dry:
        module = types.SimpleNamespace(call=_never, key="", __file__="", runner=None)
        lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", "", []
        lowering.compile_to_module = lambda: lowering.codegen() and module


def _never(args: Any) -> Any:
    raise AssertionError("this code was generated only to be read")


class _Reader:
    def __init__(self, lowering: Any, wrappers: Iterable[Any], recording: Recording) -> None:
        self._lowering, self._recording = lowering, recording
        self._lines = [line for wrapper in wrappers for line in wrapper.lines]
        self._kernels = lowering.scheduler.nodes
        self._sizer = Sizer()
        self._size = functools.partial(self._sizer, env=lowering.sizevars.shape_env)
        self._made = {
            name: step
            for step, kernel in enumerate(self._kernels)
            for name in kernel.get_buffer_names()
        }
        self._own: dict[str, Allocation] = {}
        self._keeps: dict[str, list[str]] = {}
        """For a variable of the wrapper, the others whose memory it keeps alive."""
        self._deleted: dict[str, int] = {}

    def timeline(self) -> Timeline:
        self._read_inputs()
        self._read_lines()
        self._read_results()
        end = len(self._kernels)
        for name in {*self._own, *self._keeps}:
            for allocation in self._held_by(name):
                allocation.last = max(allocation.last, self._deleted.get(name, end))
        for names, output in zip(self._recording.outputs, self._lowering.graph_outputs):
            variable = output.maybe_get_name() if isinstance(output, ir.IRNode) else None
            for allocation in self._held_by(variable or ""):
                allocation.outputs += names
        # An input that the first kernel writes over ends before it, and is held until then.
        every = (*self._own.values(), *self._workspaces())
        found = [a for a in every if a.first <= a.last or a.is_input]
        steps = [*(str(_called_for(kernel) or "") for kernel in self._kernels), "output"]
        return Timeline(found, steps, None, self._sizer.sizes, is_recorded=True)

    def _held_by(self, name: str) -> Iterator[Allocation]:
        if name in self._own:
            yield self._own[name]
        for other in self._keeps.get(name, ()):
            yield from self._held_by(other)

    def _allocation(self, elements: Any, like: Any, first: int, node: Node | None) -> Allocation:
        size = self._lowering.sizevars.simplify(sympy.sympify(elements) * like.dtype.itemsize)
        if like.device.type == "cuda":
            size = _CUDA_BLOCK * ir.FloorDiv(size + _CUDA_BLOCK - 1, _CUDA_BLOCK)
        count, formula = self._size(size)
        found = Allocation(count, first, -1, formula=formula)
        if node is not None:
            found.describe(node, is_late=self._recording.is_backward)
        found.device = like.device.type
        return found

    def _allocate(self, buffer: Any, first: int) -> None:
        is_workspace = not isinstance(buffer, ir.IRNode)
        node = None if is_workspace else _node_of(buffer)
        elements = self._lowering.get_allocation_storage_size(buffer)
        found = self._allocation(elements, buffer.get_layout(), first, node)
        if is_workspace:  # a generated kernel's own, which is deleted after its call
            found.role, self._deleted[buffer.get_name()] = "scratch", first
        self._own[buffer.get_name()] = found

    def _read_inputs(self) -> None:
        for node in self._lowering.module.graph.find_nodes(op="placeholder"):
            buffer = self._lowering.graph_inputs.get(node.target)
            if (
                isinstance(buffer, ir.TensorBox)
                and node.target in self._lowering.graph_inputs_original
                and not is_spared(node)
            ):
                original = self._lowering.graph_inputs_original[node.target]
                found = self._allocation(original.get_numel(), original.get_layout(), 0, node)
                found.is_input, found.role = True, "gradient" if is_tangent(node) else "saved"
                desc = node.meta.get("desc")
                found.position = output_of(node) if is_tangent(node) else position_of(desc)
                self._own[node.target] = found

    def _read_lines(self) -> None:
        """A line that deletes an input does not say where it stands, so its neighbours must."""
        last_read = {
            name: i for i, kernel in enumerate(self._kernels) for name in kernel.last_usage
        }
        step = 0
        for line in self._lines:
            if isinstance(line, (lines.AllocateLine, lines.FreeIfNotReusedLine)):
                step = line.scheduler_node_index
            if isinstance(line, lines.AllocateLine):
                self._allocate(line.node, step)
            elif isinstance(line, lines.ReuseLine):
                step = max(step, self._made.get(line.reused_as.get_name(), step))
                self._allocate(line.reused_as, step)
                self._deleted[line.node.get_name()] = step - 1
            elif isinstance(line, lines.FreeIfNotReusedLine) and not line.is_reused:
                self._deleted[line.node.get_name()] = step
            elif isinstance(line, lines.FreeLine):
                step = max(step, last_read.get(name := line.node.get_name(), step))
                self._deleted[name] = step

    def _read_results(self) -> None:
        """A library allocates its results itself. The wrapper names them all, and then each one."""
        for buffer in (buffer for buffer in self._lowering.buffers if buffer.name):
            name, whole = buffer.get_name(), buffer
            while isinstance(whole, ir.MultiOutput):
                self._keeps.setdefault(whole.input_name(0), []).append(whole.get_name())
                whole = whole.inputs[0]
            if name in self._own or whole.get_name() not in self._made:
                continue
            if name not in self._made:  # a result that nothing reads
                self._deleted[name] = self._made[whole.get_name()]
            if aliased := whole.get_inputs_that_alias_output():
                self._keeps.setdefault(name, []).extend(aliased)
            elif isinstance(buffer, ir.ExternKernel) and type(buffer.layout) is ir.FixedLayout:
                self._allocate(buffer, self._made[whole.get_name()])

    def _workspaces(self) -> Iterator[Allocation]:
        for step, kernel in enumerate(self._kernels):
            if (node := _called_for(kernel)) is None:
                continue
            call = kernel.node
            size, formula = self._size(node.meta.get("scratch_bytes", 0))
            if "scratch_bytes" not in node.meta:
                size = self._inside(call) or workspaces.of_call(
                    call, self._at, self._recording.room
                )
                formula = self._scaled(size, call) if size else ""
            if size:
                found = Allocation(size, step, step, formula=formula).describe(node, is_late=False)
                found.role = "tiled" if "tiled_bytes" in node.meta else "scratch"
                yield found

    def _at(self, size: Any) -> int:
        return self._size(self._lowering.sizevars.simplify(sympy.sympify(size)))[0]

    def _inside(self, call: Any) -> int:
        """What the body of a higher-order op holds at its peak, beside its results."""
        peaks = [0]
        bodies: list[Any] = [x.graph for x in vars(call).values() if isinstance(x, ir.Subgraph)]
        for body in bodies:
            if getattr(body, "scheduler", None) and body.wrapper_code.lines is not self._lines:
                with V.set_graph_handler(body):
                    recording = Recording(_never, (), False, self._recording.room)
                    live = _Reader(body, [body.wrapper_code], recording).timeline().live()
                # A loop also holds the results of its previous turn.
                peaks.append(max(live) - live[-1] * (not isinstance(call, ir.WhileLoop)))
        return max(peaks)

    def _scaled(self, size: int, call: Any) -> str:
        """At other sizes, it grows with its fastest operand, and shrinks with all of them."""
        operands = [self._size(x.get_numel()) for x in workspaces.operands(call)]
        ratios = [f"({formula}) / {count}" for count, formula in operands if formula and count]
        if not ratios:
            return ""
        total = " + ".join(f"({formula or count})" for count, formula in operands)
        whole = f"({total}) / {sum(count for count, _ in operands)}"
        return f"{size} * (max({whole}, {', '.join(ratios)}) if {whole} > 1 else {whole})"


def _node_of(buffer: Any) -> Node | None:
    return buffer.get_origin_node() or max(buffer.origins, default=None)


def _called_for(kernel: Any) -> Node | None:
    """The node of a library call. A generated kernel stands for no one node."""
    is_call = kernel.is_extern() and not isinstance(kernel.node, ir.MultiOutput)
    return getattr(kernel.node, "fx_node", None) if is_call else None
