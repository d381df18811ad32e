"""Writes a reproducer: the graph that a step was given, the plugins and the options."""

from __future__ import annotations

import contextlib
import hashlib
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import importlib_metadata
import torch
from torch.fx import GraphModule

from fxgraft.formats import Format, dumps, write_whole
from fxgraft.graph.frozen import freeze_snapshot
from fxgraft.graph.snapshot import Snapshot
from fxgraft.host import options
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host
from fxgraft.host.instruments import LOADING, Failure, Instrument, Site
from fxgraft.host.ordering import Ordered
from fxgraft.inductor.saving import cache_folder
from fxgraft.reproducers import graphs
from fxgraft.reproducers.imports import Unsavable
from fxgraft.reproducers.values import Encoder

REPRODUCER = Format(
    "reproducer",
    version=1,
    shape={
        "versions": {str: str},
        "failure": {"plugin": str, "message": str, "source": str},
        "plugins": [{"name": str, "origin": str, "installed": bool, "object?": object}],
        "options": dict,
        "imports": {"path": [str], "files": {str: str}, "script_line": int},
        "symbols": dict,
        "step?": {"name": str, "stage": str, "phase": str, "graph": graphs.SHAPE},
        "inputs": {str: {str: float}},
    },
)
_SET_BY_REPLAY = (
    "disable",
    "enable",
    "only",
    "plugins",
    "on_error",
    "reproducers",
    "reproducer_dir",
)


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
        content["failure"] = {"plugin": plugin, "message": message, "source": source}
        text = dumps(REPRODUCER.stamp(content))
        given = host.options.reproducer_dir
        # By default it lasts as long as the cache entry that may report the failure again.
        folder = Path(given).expanduser().absolute() if given else cache_folder() / "fxgraft"
        folder.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        path = folder / (re.sub(r"[^\w-]", "_", plugin)[:64] + f"-{digest}.json")
        write_whole(path, text)
    except Exception as error:
        return {"reproducer_error": f"{type(error).__name__}: {error}"}
    command = [sys.executable, "-m", "fxgraft", "replay", str(path)]
    if any(p["name"] == plugin and "unsavable" in p for p in content["plugins"]):
        command += ["--plugin", "MODULE:NAME"]
    return {"reproducer": str(path), "replay": shlex.join(command)}


def _content(host: Host, running: _Running | None, failure: Failure) -> dict[str, Any]:
    encode, step = Encoder(), None
    if running is not None:
        graph = freeze_snapshot(running.before or Snapshot(running.gm))
        step = {"name": running.step, "stage": running.site.stage, "phase": running.site.phase}
        step |= {"graph": graphs.encode_graph(graph, encode)}  # type: ignore[dict-item]
    out = host.state.failed - {failure.plugin}
    return {
        "versions": {"fxgraft": importlib_metadata.version("fxgraft"), "torch": torch.__version__},
        "plugins": [
            _plugin(p, host, encode) for p in host.known if p.enabled and p.name not in out
        ],
        "options": _options(host, encode),
        "step": step,
        "inputs": getattr(failure.cause, "profiles", {}),
        "symbols": encode.symbols,
        "imports": encode.names.as_json(),
    }


def _plugin(plugin: Plugin, host: Host, encode: Encoder) -> dict[str, Any]:
    installed = plugin.distribution is not None
    saved: dict[str, Any] = {"name": plugin.name, "origin": plugin.origin, "installed": installed}
    if not installed:
        is_named = any(isinstance(p, str) and p == plugin.name for p in host.options.plugins)
        try:
            saved["object"] = plugin.name if is_named else encode.plugin(plugin.namespace)
        except Unsavable as reason:
            saved["unsavable"] = str(reason)
    return saved


def _options(host: Host, encode: Encoder) -> dict[str, Any]:
    own, defaults = host.options, options.HostOptions()
    given = {f"inductor.{name}": value for name, value in own.inductor.items()}
    for name in options.names(own):
        if name not in (*_SET_BY_REPLAY, "inductor") and getattr(own, name) != getattr(
            defaults, name
        ):
            given[name] = getattr(own, name)
    saved = {}
    for name, value in {**given, **host.settings.others}.items():
        with contextlib.suppress(Unsavable):
            saved[name] = encode(value)
    return saved
