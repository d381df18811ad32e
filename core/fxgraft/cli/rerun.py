"""Runs the step that a reproducer names, on its graph, with today's code of its plugins."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.config import config_patches
from fxgraft.errors import FxgraftError, describe
from fxgraft.formats import FormatError
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import entry_points
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.report import Remark
from fxgraft.reproducers.graphs import decode_graph
from fxgraft.reproducers.imports import Importer
from fxgraft.reproducers.values import Decoder


class CannotReplay(FxgraftError):
    """The plugin or the step that failed is not to be found."""


def replay(
    saved: Mapping[str, Any], given: Sequence[str], note: Callable[[str], None]
) -> list[Remark]:
    """Return the step's remarks, or raise PluginError if a plugin fails.

    ``given`` names plugins to use in place of those that the file cannot name.
    """
    try:
        decode = Decoder(Importer(saved["imports"]), saved["symbols"])
    except Exception as error:
        raise _corrupt(error) from error
    host = StandardHost(
        _options(saved, decode, list(given), note), source=saved["failure"]["source"]
    )
    step = saved.get("step")
    if step is None:
        return host.journal.remarks
    pipeline = Pipeline(host)
    steps = [s for s in pipeline.steps.get(step["stage"], ()) if s.name == step["name"]]
    if not steps:
        raise CannotReplay(f"no plugin has a {step['stage']} pass named {step['name']!r} any more")
    pipeline.steps[step["stage"]] = steps
    missing: set[str] = set()
    try:
        gm = decode_graph(step["graph"], decode, missing)
    except Exception as error:
        raise _corrupt(error) from error
    if missing:
        note(f"Not found here, so only their shapes are replayed: {', '.join(sorted(missing))}")
    if host.verifier:
        host.verifier.inputs.profiles = saved["inputs"]
    with torch._inductor.config.patch(config_patches(None, host.options.inductor)):
        pipeline.run(Site(step["stage"], step["phase"]), gm)
    return host.journal.remarks


def _corrupt(error: Exception) -> FormatError:
    return FormatError(f"the reproducer is corrupt: {type(error).__name__}: {error}")


def _options(
    saved: Mapping[str, Any], decode: Decoder, given: list[str], note: Callable[[str], None]
) -> dict[str, Any]:
    culprit = saved["failure"]["plugin"]
    available = {point.name for point in entry_points()}
    only, extra, gone = [], [], set()
    for plugin in sorted(saved["plugins"], key=lambda plugin: plugin["name"] != culprit):
        name = plugin["name"]
        try:
            if plugin["installed"] and name in available and not (given and name == culprit):
                only.append(name)
            else:
                extra.append(_load(plugin, decode, given, name == culprit))
        except PLUGIN_FAULTS as error:
            if name == culprit:
                raise CannotReplay(
                    f"cannot load the plugin {name!r}: {describe(error)}. Say where it is with "
                    "--plugin MODULE:NAME."
                ) from error
            note(f"Going on without the plugin {name!r}: {describe(error)}")
            gone.add(name)
    options = {}
    owners = {"", "inductor", *(plugin["name"] for plugin in saved["plugins"])} - gone
    for name, value in saved["options"].items():
        if name.startswith("inductor.") or name.rpartition(".")[0] in owners:
            try:
                options[name] = decode(value)
            except Exception as error:
                note(f"Going on without the option {name!r}: {describe(error)}")
    fixed = {"only": only, "plugins": extra, "disable": [], "enable": [], "on_error": "raise"}
    return options | fixed | {"reproducers": False}


def _load(plugin: Mapping[str, Any], decode: Decoder, given: list[str], is_culprit: bool) -> Any:
    if given and (is_culprit or plugin.get("object") is None):
        found = pkgutil.resolve_name(given.pop(0))
    elif plugin.get("object") is not None:
        found = decode(plugin["object"])
    else:
        raise CannotReplay(plugin.get("unsavable", f"{plugin['origin']} is not installed"))
    if not isinstance(found, str) and getattr(found, "fxgraft_name", None) != plugin["name"]:
        setattr_ = type.__setattr__ if isinstance(found, type) else object.__setattr__
        setattr_(found, "fxgraft_name", plugin["name"])  # its options go by that name
    return found
