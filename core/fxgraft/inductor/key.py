"""The part of Inductor's cache key that fxgraft adds."""

from __future__ import annotations

import hashlib

from torch.fx import GraphModule

import fxgraft
from fxgraft.host.fingerprint import Unhashable, package_fingerprint, plugin_fingerprint
from fxgraft.host.host import LOADING, Host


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
    parts += sorted(host.journal.failed)
    # torch's own key leaves out annotations, so it would give stale hits when one changes.
    for module in gm.modules():
        if isinstance(module, GraphModule):
            parts.append(module.code)
            parts += [repr(node.meta.get("custom")) for node in module.graph.nodes]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()
