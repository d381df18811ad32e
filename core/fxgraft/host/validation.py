"""The one table of what each of fxgraft's hooks may answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.answers import Budget, Offer, Outputs, Pass, Refuse, Scale, Split
from fxgraft.errors import PluginError, suggest
from fxgraft.graph import nbytes
from fxgraft.host.options import check_schema
from fxgraft.host.registration import declared_hooks
from fxgraft.inductor.internals.settings import aot_settings, setting_names
from fxgraft.patterns import PatternSet
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.regions import contract
from fxgraft.wrappers import Source

Check = Callable[[Any, Mapping[str, Any]], Any]
"""Takes an answer and the question's arguments. Raises, or returns the answer in its usual form."""


def _first(kind: type, name: str, also: Check | None = None) -> Check:
    """For a hook whose first answer wins."""

    def check(value: Any, arguments: Mapping[str, Any]) -> Any:
        if value is False:
            raise PluginError("returned False. Return None to pass, or fxgraft.Refuse(reason).")
        if not isinstance(value, (kind, Refuse)):
            raise PluginError(f"returned {value!r}, not {name}, a Refuse or None.")
        if also is not None and not isinstance(value, Refuse):
            also(value, arguments)
        return value

    return check


def _list_of(kind: type) -> Check:
    def check(value: Any, arguments: Mapping[str, Any]) -> list[Any]:
        items = [value] if isinstance(value, kind) else list(value)
        for item in items:
            if not isinstance(item, kind):
                raise PluginError(f"returned {item!r}, not a fxgraft.{kind.__name__}.")
        return items

    return check


def _is_rooted(rewrite: Rewrite, arguments: Mapping[str, Any]) -> None:
    if rewrite.match.node is not (node := arguments["node"]):
        raise PluginError(f"was asked about {node}, and answered for {rewrite.match.node}.")


def _fits_graph(outputs: Outputs, arguments: Mapping[str, Any]) -> None:
    graph = arguments["gm"].graph
    positions, count = set(outputs.positions), len(graph.output_node().args[0])
    if not positions or len(positions) < len(outputs.positions) or positions - set(range(count)):
        raise PluginError(
            f"{outputs.positions!r} are not distinct positions among {count} outputs."
        )
    if not (callable(outputs.build) and set(outputs.parts) <= set(graph.nodes)):
        raise PluginError("Outputs takes nodes of the graph, and a function of their values.")


def _are_nodes(nodes: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    if any(getattr(node, "graph", None) is not arguments["gm"].graph for node in nodes):
        raise PluginError("a cut is a node of the graph, the first one after it.")


def _offers(value: Any, arguments: Mapping[str, Any]) -> list[Offer] | Refuse:
    if isinstance(value, Refuse):
        return value
    offers, graph = _list_of(Offer)(value, arguments), arguments["gm"].graph
    if any(getattr(node, "graph", None) is not graph for o in offers for node in o.values):
        raise PluginError("an Offer's values must be nodes of the graph.")
    for offer in (offer for offer in offers if offer.kind == "compress"):
        if offer.frees > (size := sum(map(nbytes, offer.values))):
            raise PluginError(f"it offers to free {offer.frees} of {offer.values}'s {size} bytes.")
    return offers


def _settings(value: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise PluginError(f"returned {value!r}, not a dict of settings.")
    known = setting_names(aot_settings())
    for name in value.keys() - known:
        raise PluginError(f"unknown setting {name!r}. {suggest(name, known)}")
    return value


CHECKS: dict[str, Check] = {
    "plugin_options": lambda schema, _: check_schema(schema),
    "plugin_hooks": lambda namespace, _: declared_hooks(namespace),
    "graph_passes": _list_of(Pass),
    "autograd_settings": _settings,
    "pattern_sets": _list_of(PatternSet),
    "propagate_scale": _first(Scale, "a Scale"),
    "propagate_chunk": _first(Split, "a Split"),
    "rematerialize": _first(GraphModule, "the graph module"),
    "checkpoint_policy": _first(CheckpointPolicy, "a torch.utils.checkpoint.CheckpointPolicy"),
    "propose_cuts": _first(Sequence, "a list of nodes", _are_nodes),
    "memory_budget": _first(Budget, "a Budget"),
    "memory_offers": _offers,
    "detect_regions": _first(object, "", lambda regions, asked: contract(asked["gm"], regions)),
    "match_pattern": _first(Rewrite, "a Replacement, a Lowering", _is_rooted),
    "replace_outputs": _first(Outputs, "an Outputs", _fits_graph),
    "codegen_wrapper": _first(Source, "a wrappers.Source"),
}
