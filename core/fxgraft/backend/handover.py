"""What a piece's compile must know of the values that pass between it and other pieces."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.graph import closure, is_backward, is_call, is_tangent, is_view, nbytes
from fxgraft.graph.boundary import PRIVATE, position_of
from fxgraft.graph.traits import Kind, kind_of
from fxgraft.host.state import State

_WORTH_REPEATING = 4096


class Handover(NamedTuple):
    """Each has positions among the piece's inputs or outputs."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    """Those that no caller can reach."""
    common: tuple[int, ...] = ()
    """Of those inputs, the ones that other pieces get too, as they do an attention mask."""

    def mark(self, joint: Graph) -> None:
        """One graph would save once what each piece makes of a common input. So none saves it."""
        inputs = [node for node in joint.find_nodes(op="placeholder") if not is_tangent(node)]
        places = {node: position_of(node.meta.get("desc")) for node in inputs}
        for node in (node for node in inputs if places[node] in self.inputs):
            node.meta[PRIVATE] = True
        if len(inputs) == len(joint.find_nodes(op="placeholder")):
            return
        common = {node for node in inputs if places[node] in self.common}
        derived, alike = closure(common, lambda node: node.users), set(common)
        for node in (node for node in joint.nodes if is_call(node) and not is_backward(node)):
            is_cheap = is_view(node) or kind_of(node) is Kind.INLINED
            if is_cheap and alike.issuperset(n for n in node.all_input_nodes if nbytes(n)):
                alike.add(node)
                if node in derived and not is_view(node) and nbytes(node) >= _WORTH_REPEATING:
                    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)

    def drop_guards(self, state: State) -> None:
        state.guards -= {guard for guard in state.guards if guard.position in self[guard.is_output]}
