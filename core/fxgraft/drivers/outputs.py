"""Asks ``replace_outputs``, takes those out of the graph, and builds them after each run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.answers import Outputs, Refuse
from fxgraft.drivers.steps import driver
from fxgraft.errors import PluginError
from fxgraft.graph import closure, effect_of, is_call, source_of
from fxgraft.graph.subgraphs import is_subgraph
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Edit, Site

HOOK = "replace_outputs"


class OutputDriver:
    """It edits the graph itself, since no transaction may change what a graph returns."""

    def __init__(self) -> None:
        self._build: Callable[[list[Any], tuple[Any, ...]], list[Any]] | None = None

    @property
    def has_replaced(self) -> bool:
        return self._build is not None

    def steps(self, host: Host) -> Iterator[Step]:
        if host.implementers(HOOK):
            yield driver(host, HOOK, "pre_grad", self._run)

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The function that returns what the graph did at first."""
        build = self._build
        return compiled if build is None else lambda *args: build(list(compiled(*args)), args)

    def _run(self, host: Host, site: Site, gm: GraphModule) -> bool:
        if is_subgraph(gm):
            return False
        with host.journal.held() as remarks:
            answers = host.ask(HOOK, site, {"gm": gm})
            if not answers or isinstance(answers[0].value, Refuse):
                return False
            plugin, outputs = answers[0].plugin, answers[0].value
            source = source_of(_results(gm)[outputs.positions[0]])
            self._build = _take_out(gm, outputs, plugin)
            edit = Edit(plugin, "the replacement of outputs", source)
            if not any(remark.status == "applied" for remark, _ in remarks):
                host.remark(plugin, "applied", "replaced outputs of the graph", site, source=source)
        for instrument in host.instruments:
            instrument.after_unchecked_edit(site, edit, "it changes what the graph returns")
        return True


def _results(gm: GraphModule) -> list[Any]:
    return list(gm.graph.output_node().args[0])  # type: ignore[arg-type]


def _take_out(
    gm: GraphModule, outputs: Outputs, plugin: str
) -> Callable[[list[Any], tuple[Any, ...]], list[Any]]:
    """Returns the function from the new graph's results and its inputs to the old results."""
    graph, positions, build = gm.graph, list(outputs.positions), outputs.build
    old = _results(gm)
    kept = [index for index in range(len(old)) if index not in positions]
    inputs = list(graph.find_nodes(op="placeholder"))
    new = [old[index] for index in kept]
    new += [part for part in dict.fromkeys(outputs.parts) if part not in (*inputs, *new)]
    graph.output_node().args = (tuple(new),)
    replaced = (old[index] for index in positions if isinstance(old[index], Node))
    for node in sorted(closure(replaced, lambda node: node.all_input_nodes), reverse=True):
        if is_call(node) and not node.users and not effect_of(node):
            graph.erase_node(node)
    places = [[*new, *inputs].index(part) for part in outputs.parts]

    def rebuild(results: list[Any], args: tuple[Any, ...]) -> list[Any]:
        available = [*results, *args]
        built = build(*(available[place] for place in places))
        if not isinstance(built, (list, tuple)) or len(built) != len(positions):
            raise PluginError(f"plugin {plugin!r} must build a list of {len(positions)} outputs")
        by_position = dict(zip(kept, results)) | dict(zip(positions, built))
        return [by_position[index] for index in range(len(by_position))]

    return rebuild
