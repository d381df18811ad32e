"""What a graph from after autograd exchanges with its caller, and a forward with its backward.

AOTAutograd describes each input and output in ``meta["desc"]``. The body of a higher-order op has
no such descriptions, so it has no results and saves nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph.aliasing import aliased, reads_only_sizes, views_of, written
from fxgraft.graph.facts import is_backward, is_tangent
from fxgraft.graph.values import is_tensor

PRIVATE = "fxgraft_private"
"""In ``meta``, says that no caller writes an input before the backward, as one from a piece."""
WEIGHT = "fxgraft_weight"
_SAVED = "SavedForBackwards"


def results_of(graph: Graph) -> dict[int, Hashable]:
    """The tensors that leave the compiled function, gradients among them, by output position.

    Each has a name that is the same in the joint graph and in its halves.
    """
    described = _described(graph)
    return {position: desc for position, desc in described if not _kind(desc).startswith(_SAVED)}


def saved_of(graph: Graph) -> list[int]:
    """The output positions of the tensors that a forward keeps for its backward."""
    return [position for position, desc in _described(graph) if _kind(desc).startswith(_SAVED)]


def is_saved(graph: Graph, position: int) -> bool:
    """Whether it is among ``saved_of(graph)``, in constant time."""
    return _kind(_description(graph, position)).startswith(_SAVED)


def _described(graph: Graph) -> Iterator[tuple[int, Any]]:
    for position in range(len(graph.output_node().meta.get("desc") or ())):
        if (desc := _description(graph, position)) is not None:
            yield position, desc


def _description(graph: Graph, position: int) -> Any:
    """That of the tensor at this output position, if there is one."""
    output = graph.output_node()
    nodes, descs = output.args[0], output.meta.get("desc") or ()
    if not (isinstance(nodes, Sequence) and 0 <= position < len(descs) == len(nodes)):
        return None
    node = nodes[position]
    return descs[position] if isinstance(node, Node) and is_tensor(node) else None


def updated_inputs(graph: Graph) -> dict[Node, Node | None]:
    """The inputs that a call changes, each with the node that first writes it.

    That is None if the graph returns the new value, for AOTAutograd to write back.
    """
    descs = graph.output_node().meta.get("desc") or ()
    updates = (part for desc in descs for part in _parts(desc) if hasattr(part, "mutated_input"))
    afterwards = {position_of(update.mutated_input) for update in updates} - {None}
    found: dict[Node, Node | None] = {}
    for node in filter(is_tensor, graph.find_nodes(op="placeholder")):
        write = min((user for user in node.users if node in written(user)), default=None)
        if write is not None or (afterwards and position_of(node.meta.get("desc")) in afterwards):
            found[node] = write
    return found


def is_read_by_backward(node: Node) -> bool:
    """Whether a joint graph's backward itself reads this allocation, or a view of it.

    Eager saves such a tensor, so a caller must leave it alone until the backward. An operand of
    one of the user's checkpoints counts, since eager reads that again too.
    """
    views = views_of(node)
    users = (user for view in views for user in view.users if user not in views)
    late = (user for user in users if _runs_late(user) or "ac_graph_id" in user.meta)
    return any(user.op != "output" and not reads_only_sizes(user) for user in late)


def _runs_late(node: Node) -> bool:
    """torch leaves the ops of a custom Function's backward with no tag."""
    return is_backward(node) or "partitioner_tag" not in node.meta


def is_weight(node: Node) -> bool:
    """Whether a node of a graph from after autograd is a parameter, or a view of one."""
    while (base := aliased(node)) is not None:
        node = base
    return bool(node.meta.get(WEIGHT))


def exposed_input(node: Node) -> Node | None:
    """The input that ``node`` is, or is a view of, if a caller may write it before the backward."""
    while (base := aliased(node)) is not None:
        node = base
    is_input = node.op == "placeholder" and is_tensor(node) and not is_tangent(node)
    return node if is_input and not (node.meta.get(PRIVATE) or is_read_by_backward(node)) else None


def position_of(desc: Any) -> int | None:
    """Among the captured graph's inputs or outputs: the one that this is, or is a part of."""
    *_, whole = _parts(desc)
    return whole.idx if _kind(whole) in ("PlainAOTInput", "PlainAOTOutput") else None


def _parts(desc: Any) -> Iterator[Any]:
    """An inner tensor, then its subclass; a view's base, then the view."""
    yield desc
    while (desc := getattr(desc, "base", None) or getattr(desc, "base_of", None)) is not None:
        yield desc


def _kind(desc: Any) -> str:
    return type(desc).__name__


def of_forward(joint_descs: Sequence[Any]) -> list[Any]:
    """The descriptions of a joint graph's outputs that its forward returns to the caller."""
    others = ("NoneType", "GradAOTOutput", "ForwardTokenAOTOutput", "BackwardTokenAOTOutput")
    return [desc for desc in joint_descs if not any(_kind(p) in others for p in _parts(desc))]
