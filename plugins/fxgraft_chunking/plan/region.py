"""Grows the part of the graph that runs inside the loop, starting from the logits.

Its nodes are the *members*. A value is *wide* if its rows are about as long as those of the logits.
Every user of a wide value is pushed into the loop, or that value would be needed whole. A producer
is pulled in if its result is wide (a teacher's logits, a one-hot gradient), or if it lies between
two members (the log of a softmax's sum).
"""

from __future__ import annotations

import operator
from collections.abc import Iterator

from torch.fx import Node

import fxgraft
from fxgraft.graph import (
    Editor,
    closure,
    effect_of,
    guess_size,
    is_pointwise,
    is_tensor,
    is_view,
    packet,
    shape,
    tensors,
    value,
)
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.plan.canonicalise import canonicalise, has_data_dependent_size
from fxgraft_chunking.plan.placement import Operand, Placement, Placer
from fxgraft_chunking.plan.rows import PICKS, Layout
from fxgraft_chunking.plan.seeds import SHRINK, depth
from fxgraft_chunking.rules.families import IMMOVABLE, MATMULS, aten


class Region:
    def __init__(self, seed: Node, dim: int, ctx: fxgraft.Context) -> None:
        """Raises Declined. ``dim`` is the dimension of ``seed`` that holds the rows.

        A batch of matrices is folded into one, and then it is a dimension of that one.
        This rewrites ops in the graph of ``seed``, which should therefore be an excerpt.
        """
        self.editor, self._placer = Editor(seed.graph), Placer(ctx)
        if packet(seed) is aten.bmm:
            reshaped = canonicalise(self.editor, seed).get(seed)
            if reshaped is None:
                raise Declined("the logits come from a batch of different matrices", seed)
            self.editor.replace(seed, reshaped)
            seed = reshaped.all_input_nodes[0]
        if guess_size(shape(seed)[dim]) < 2:
            raise Declined("the logits have only one row", seed)

        self.seed, self.dim, self.rows = seed, dim, shape(seed)[dim]
        lists = (node for node in seed.graph.find_nodes(op="placeholder") if PICKS in node.meta)
        self._counts = [self.rows, *(shape(node)[0] for node in lists)]
        self.members: dict[Node, Placement] = {}
        self.layouts: dict[Node, Layout] = {}
        """For the members that have rows; the others are joins, or have several results."""
        self.wide: dict[Node, None] = {}
        self.costly: set[Node] = set()
        """The wide members that take a matmul to rebuild."""
        layout = Layout((dim,))
        width = guess_size(layout.width(shape(seed)))
        self._narrow_width = max(width * depth(seed) // _length(seed, layout), width // SHRINK)
        self._tried: set[Node] = set()
        self._downstream: dict[Node, None] = {}

        if not self._pull(seed, layout):
            raise Declined(f"{seed.target} cannot be split by rows", seed)
        while self._grow():
            pass
        self._duplicate_for_outside_users()

    def is_internal(self, source: Node, user: Node) -> bool:
        """Whether ``user`` can take its block of ``source`` straight from the same loop."""
        if source not in self.members or user not in self.members:
            return False
        if user.target is operator.getitem:
            return True
        operand = self.members[user].inputs.get(source)
        return (
            operand is not None
            and source in self.layouts
            and operand.layout == self.layouts[source]
        )

    def outside_users(self, node: Node) -> list[Node]:
        return [user for user in node.users if not self.is_internal(node, user)]

    def _grow(self) -> bool:
        """Push and pull once through the graph, and return whether that changed anything."""
        size = len(self.members), len(self._tried)
        for node in list(self.editor.graph.nodes):
            if node.op == "call_function" and node not in self.members and node.users:
                self._push(node)
        self._downstream = closure(self.members, lambda node: node.users)
        for member in list(self.members):
            self._pull_inputs(member)
        return size != (len(self.members), len(self._tried))

    def _push(self, node: Node) -> None:
        """Let ``node`` join if it uses a wide member."""
        sources = sorted(
            (source for source in node.all_input_nodes if source in self.wide),
            key=lambda source: source not in self.costly,
        )
        required = any(source in self.costly for source in sources)
        if not sources or (node in self._tried and not required):
            return
        self._tried.add(node)
        if packet(node) in (aten.sym_size, aten.sym_numel, aten.sym_stride):
            node.replace_all_uses_with(self.editor.size(value(node)))
            return
        known = {source: self.layouts[source] for source in sources}
        previous = node.prev
        if replacements := canonicalise(self.editor, node, known[sources[0]], self._counts):
            added = list(_between(previous, node))
            self._replace(node, replacements)
            for new in added:
                if new.op == "call_function" and new.users and new not in self.members:
                    self._push(new)
            return
        try:
            placement = self._placer.from_inputs(node, known)
            # Inductor fuses a total of cheap values. In a loop it would take a pass of its own.
            if required or not (isinstance(placement.result, str) and self._is_cheap_total(node)):
                self._add(node, placement)
        except Declined:
            if required:
                raise

    def _is_cheap_total(self, node: Node) -> bool:
        wide = closure([node], lambda n: filter(self.wide.__contains__, n.all_input_nodes))
        fused = (is_pointwise(n) or is_view(n) or packet(n) is aten.full for n in list(wide)[1:])
        return packet(node) not in MATMULS and all(fused)

    def _pull_inputs(self, member: Node) -> None:
        if packet(member) in MATMULS:
            return  # its operands are the hidden states and the weights, which stay outside
        for source, operand in list(self.members[member].inputs.items()):
            layout = operand.layout
            if layout is None or source in self.members or source.op != "call_function":
                continue
            if not source.users:  # pulling an earlier input has replaced it
                continue
            if self._is_wide(source, layout) or (
                source in self._downstream and packet(source) not in MATMULS
            ):
                self._pull(source, layout)

    def _pull(self, node: Node, layout: Layout) -> bool:
        """Let ``node`` join with this layout if it can, and return whether it did."""
        if node.target is operator.getitem or effect_of(node) & IMMOVABLE:
            return False
        if _narrows(node, layout):
            return False
        like = layout if packet(node) in (aten.scatter, aten.scatter_add) else None
        if replacements := canonicalise(self.editor, node, like, self._counts):
            self._replace(node, replacements)
            return node in replacements and self._pull(replacements[node], layout)
        placement = self._placer.from_result(node, layout)
        if placement is None or self._obstacle(node, placement):
            return False
        self._add(node, placement)
        return True

    def _obstacle(self, node: Node, placement: Placement) -> str | None:
        """Why a node cannot be a member, although its rules allow it."""
        if has_data_dependent_size(node, self._counts):
            return f"a size of {node.target} depends on the data, not on the inputs' shapes"
        for tensor in (t for n in (node, *placement.inputs) for t in tensors(n)):
            if tensor.device != value(self.seed).device:
                return f"{node.target} has rows on {tensor.device}, away from the logits"
        return None

    def _replace(self, node: Node, replacements: dict[Node, Node]) -> None:
        """Put the canonical form of ``node`` in its place."""
        for old, new in replacements.items():
            for user in list(old.users):
                self._redirect(user, old, new)
        for old in dict.fromkeys([*replacements, node]):
            for table in (self.members, self.layouts, self.wide):
                table.pop(old, None)
            self.costly.discard(old)
            self.editor.graph.erase_node(old)

    def _redirect(self, user: Node, old: Node, new: Node) -> None:
        """Every change of an input goes through here, since placements name inputs by node."""
        if user in self.members:
            inputs = self.members[user].inputs
            if new in user.all_input_nodes and inputs.get(new) != inputs.get(old):
                raise Declined(f"{user.target} takes one value with its rows in two ways", user)
            if old in inputs:
                self.members[user].inputs = {new if n is old else n: inputs[n] for n in inputs}
        user.replace_input_with(old, new)

    def _add(self, node: Node, placement: Placement) -> None:
        if reason := self._obstacle(node, placement):
            raise Declined(reason, node)
        self.members[node] = placement
        if isinstance(placement.result, Operand):
            layout = placement.result.layout
            assert layout is not None
            self.layouts[node] = layout
            if self._is_wide(node, layout) and not _narrows(node, layout):
                self.wide[node] = None
        self._pull_inputs(node)
        sources = node.all_input_nodes
        if node.target is operator.getitem:
            sources = sources[0].all_input_nodes
        is_source = node is self.seed or packet(node) in MATMULS
        if node in self.wide and (is_source or not self.costly.isdisjoint(sources)):
            self.costly.add(node)
        if not is_tensor(node):
            for user in list(node.users):
                if user.target is not operator.getitem:
                    raise Declined(f"the results of {node.target} are used as a whole", node)
                self._add(user, Placement({}, placement.result[user.args[1]]))

    def _is_wide(self, node: Node, layout: Layout) -> bool:
        return guess_size(layout.width(shape(node))) > self._narrow_width

    def _duplicate_for_outside_users(self) -> None:
        """Give users outside the loop their own copy of a view, or of a wide value with no matmul.

        Any other wide value would have to leave the loop whole. That is allowed only if the
        function returns it, and so must hold it anyway.
        """
        graph = self.editor.graph
        for node in [node for node in reversed(graph.nodes) if node in self.wide]:
            users = [user for user in self.outside_users(node) if user.users or user.op == "output"]
            is_cheap = is_view(node) or node not in self.costly
            if users and is_cheap and node.target is not operator.getitem:
                with graph.inserting_after(node):
                    duplicate = graph.node_copy(node)
                for user in users:
                    self._redirect(user, node, duplicate)
            elif users:
                reached = closure(users, lambda n: n.users if is_view(n) else ())
                if blocker := next(
                    (n for n in reached if n.op != "output" and not is_view(n)), None
                ):
                    raise Declined(f"{blocker.target} needs all the rows at once", blocker)


def _length(matrix: Node, layout: Layout) -> int:
    """The shorter side of a matrix, of those that hold no rows."""
    sizes = shape(matrix)
    sides = (dim for dim in range(len(sizes))[-2:] if dim not in layout.dims)
    return min((guess_size(sizes[dim]) for dim in sides), default=1)


def _narrows(node: Node, layout: Layout) -> bool:
    return packet(node) in MATMULS and _length(node, layout) <= depth(node)


def _between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next
