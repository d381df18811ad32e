"""Writes a reproducer: the graph that a step was given, the plugins and the options."""

from __future__ import annotations

import contextlib
import decimal
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import importlib_metadata
import torch
from torch.fx import GraphModule

from fxgraft.formats import Format, check_limits, dumps, write_whole
from fxgraft.graph.frozen import Frozen, freeze_snapshot
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.snapshot import Snapshot
from fxgraft.host.host import Host
from fxgraft.host.instruments import LOADING, Failure, Instrument, Site
from fxgraft.host.ordering import Ordered
from fxgraft.host.private import private_options, public_options, redacted, secrets_of
from fxgraft.inductor.saving import cache_folder
from fxgraft.report import replay_command
from fxgraft.reproducers import graphs, plugins
from fxgraft.reproducers.values import Encoder

REPRODUCER = Format(
    "reproducer",
    version=1,
    shape={
        "versions": {str: str},
        "failure": {"plugin": str, "message": str, "source": str},
        "plugins": [{"name": str, "origin": str, "installed": bool, "object?": object}],
        "options": dict,
        "withheld?": [str],
        "symbols": dict,
        "step?": {"name": str, "stage": str, "phase": str, "graph": graphs.SHAPE},
        "inputs": {str: {str: float}},
    },
)
_FEW = 4


@dataclass
class _Running:
    step: str
    site: Site
    gm: GraphModule
    before: Snapshot | None = None
    """Set once the graph may be half edited."""


class Reproducers(Instrument):
    """Saves each failure of a step or of the loading. Any other has no graph to replay."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._running: _Running | None = None

    @contextlib.contextmanager
    def around_step(self, step: Ordered, site: Site, gm: GraphModule) -> Iterator[None]:
        self._running = _Running(step.name, site, gm)
        try:
            yield
        finally:
            self._running = None

    def before_edits(self, site: Site, before: Snapshot) -> None:
        if self._running is not None:
            self._running.before = before

    def on_failure(self, site: Site, failure: Failure) -> Mapping[str, Any]:
        return _save(self._host, self._running, failure) if self._running or site == LOADING else {}


def _save(host: Host, running: _Running | None, failure: Failure) -> dict[str, str]:
    """Return what the failure's remark should hold of the reproducer. Never raises."""
    plugin, message, source, _ = failure
    try:
        content = _content(host, running, failure)
        message = redacted(message, secrets_of(host))
        content["failure"] = {"plugin": plugin, "message": message, "source": source}
        text = dumps(REPRODUCER.stamp(content))
        check_limits(text.encode(), "it")
        given = host.options.reproducer_dir
        # By default it lasts as long as the cache entry that may report the failure again.
        folder = Path(given).expanduser().absolute() if given else cache_folder() / "fxgraft"
        folder.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        path = folder / (re.sub(r"[^\w-]", "_", plugin)[:64] + f"-{digest}.json")
        write_whole(path, text)
    except Exception as error:
        return {"reproducer_error": f"{type(error).__name__}: {error}"}
    data = {"reproducer": str(path)}
    for saved in content["plugins"]:
        if saved["name"] == plugin and not saved["installed"]:
            data["replay_plugin"] = plugins.flag_for(saved)
    return data | {"replay": replay_command(str(path), data.get("replay_plugin"))}


def _content(host: Host, running: _Running | None, failure: Failure) -> dict[str, Any]:
    encode, step, inputs = Encoder(), None, {}
    if running is not None:
        graph = freeze_snapshot(running.before or Snapshot(running.gm))
        step = {"name": running.step, "stage": running.site.stage, "phase": running.site.phase}
        step |= {"graph": graphs.encode_graph(graph, encode)}  # type: ignore[dict-item]
        inputs = _statistics(graph, getattr(failure.cause, "profiles", {}))
    out = host.state.failed - {failure.plugin}
    own = {"verify": host.options.verify, "require_patterns": host.options.require_patterns}
    options = {name: value for name, value in own.items() if value} | public_options(host)
    return {
        "versions": {"fxgraft": importlib_metadata.version("fxgraft"), "torch": torch.__version__},
        "plugins": [
            plugins.describe(p, host) for p in host.known if p.enabled and p.name not in out
        ],
        "options": {name: encode(value) for name, value in options.items()},
        "withheld": list(private_options(host)),
        "step": step,
        "inputs": inputs,
        "symbols": encode.symbols,
        "imports": {"path": [], "files": {}, "script_line": 0},  # unused, but part of version 1
    }


def _statistics(graph: Frozen, profiles: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Too rough to give away a weight or a token, and none for a tensor of a few numbers."""
    found = {}
    for call in graph.placeholders:
        if call.name in profiles and guess_size(call.value.numel()) > _FEW:
            profile = profiles[call.name]
            found[call.name] = {key: _rough(profile[key]) for key in profile}
    return found


def _rough(number: float) -> float:
    """Two digits, rounded toward zero so that the largest index stays in range."""
    return float(decimal.Context(2, decimal.ROUND_DOWN).create_decimal(number))
