"""The part of Inductor's cache key that fxgraft adds."""

from __future__ import annotations

import functools
import hashlib
import re

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft.backend.fingerprint import Unhashable, package_fingerprint, plugin_fingerprint
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.host.host import Host
from fxgraft.host.instruments import LOADING


def cache_key(host: Host, gm: GraphModule) -> str | None:
    """A hash of the host, its plugins in order, their options and the graph; None if unsafe."""
    try:
        parts = [package_fingerprint(fxgraft)]
    except Unhashable as reason:
        host.remark("fxgraft", "declined", f"caching is off, because {reason}", LOADING)
        return None
    for plugin in host.plugins:
        try:
            parts.append(plugin_fingerprint(plugin))
        except (Unhashable, RecursionError, ValueError) as reason:
            host.remark(plugin.name, "declined", f"caching is off, because {reason}", LOADING)
            return None
    parts += [f"{name}={value}" for name, value in host.options.in_cache_key().items()]
    parts += sorted(host.state.failed)
    for module in graph_modules(gm):
        parts += [module.code, *map(_labels, module.graph.nodes)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _labels(node: Node) -> str:
    """What a pass may pick a node by, and torch's own key leaves out."""
    stack = (node.meta.get("nn_module_stack") or {}).values()
    frames = _without_places(node.meta.get("stack_trace") or "")
    return repr((node.meta.get("custom"), list(stack), frames))


@functools.lru_cache(maxsize=4096)
def _without_places(stack_trace: str) -> str:
    """Keeps the names of files and functions, so that code may move with no cache miss."""
    return re.sub(r'(?<=File ")[^"]*[/\\]|(?<=", line )\d+', "", stack_trace)
