"""Runs the step that a reproducer names, on its graph, with today's code of its plugins."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fxgraft import graph
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.config import config_patches
from fxgraft.errors import FxgraftError, brief, describe
from fxgraft.formats import FormatError
from fxgraft.graph.values import leaves
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import entry_points
from fxgraft.host.instruments import Site
from fxgraft.host.options import ENVIRONMENT_VARIABLE
from fxgraft.host.pipeline import Pipeline
from fxgraft.host.private import as_number
from fxgraft.inductor.internals.settings import inductor_settings
from fxgraft.inductor.saving import load_compiler
from fxgraft.report import Remark
from fxgraft.reproducers.graphs import decode_graph
from fxgraft.reproducers.imports import Importer
from fxgraft.reproducers.plugins import ANYWHERE, Given, flag_for
from fxgraft.reproducers.values import Decoder, Missing

Note = Callable[[str], None]


class CannotReplay(FxgraftError):
    """The plugin or the step that failed is not to be found."""


def replay(saved: Mapping[str, Any], places: Sequence[str], note: Note) -> list[Remark]:
    """Return the step's remarks, or raise PluginError if a plugin fails.

    ``places`` are the values of ``--plugin``.
    """
    load_compiler()
    given = list(map(_import, places))
    with _or_corrupt():
        decode = Decoder(Importer(place.partition(":")[0] for place in places), saved["symbols"])
    options, present = _plugins(saved, given, decode, note)
    options |= _options(saved, present, note) | {"on_error": "raise", "reproducers": False}
    host = StandardHost(options, source=saved["failure"]["source"])
    step = saved.get("step")
    if step is None:
        return host.journal.remarks
    pipeline = Pipeline(host)
    steps = [s for s in pipeline.steps.get(step["stage"], ()) if s.name == step["name"]]
    if not steps:
        name, stage = brief(step["name"]), brief(step["stage"])
        raise CannotReplay(f"no plugin has a pass named {name} at the stage {stage} any more")
    pipeline.steps[step["stage"]] = steps
    missing: list[Missing] = []
    with _or_corrupt():
        gm = decode_graph(step["graph"], decode, missing)
    _say_what_is_missing(missing, note)
    if host.verifier:
        host.verifier.inputs.profiles = saved["inputs"]
    with inductor_settings().patch(config_patches(None, host.options.inductor)):
        pipeline.run(Site(step["stage"], step["phase"]), gm)
    return host.journal.remarks


@contextlib.contextmanager
def _or_corrupt() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise FormatError(f"the reproducer is corrupt: {type(error).__name__}: {reason}") from error


def _import(place: str) -> Given:
    if place == ANYWHERE:
        raise CannotReplay(f"in place of {ANYWHERE}, name a module and the plugin in it")
    try:
        return Given(place)
    except PLUGIN_FAULTS as error:
        raise CannotReplay(f"cannot import --plugin {place}: {describe(error)}") from error


def _plugins(
    saved: Mapping[str, Any], given: list[Given], decode: Decoder, note: Note
) -> tuple[dict[str, Any], set[str]]:
    """The options that choose the plugins, and the names of those."""
    culprit, available = saved["failure"]["plugin"], {point.name for point in entry_points()}
    plugins = sorted(saved["plugins"], key=lambda plugin: plugin["name"] != culprit)
    given = [item for item in given if item.is_plugin]
    spare = [item for item in given if not any(map(item.is_named_by, plugins))]
    only, extra = [], {}
    for plugin in plugins:
        name = plugin["name"]
        is_installed = plugin["installed"] and name in available
        item = next((item for item in given if item.is_named_by(plugin)), None)
        if item is None and spare and (name == culprit or not is_installed):
            item = spare.pop(0)
        if item is not None:
            extra[name] = _make(item, plugin, decode)
        elif is_installed:
            only.append(name)
        elif name == culprit:
            raise CannotReplay(f"cannot load the plugin {brief(name)}: {_how_to_load(plugin)}")
        else:
            note(f"Going on without the plugin {brief(name)}: {_how_to_load(plugin)}")
    options = {"only": only, "plugins": list(extra.values()), "disable": [], "enable": []}
    return options, {*only, *extra}


def _make(item: Given, plugin: Mapping[str, Any], decode: Decoder) -> Any:
    try:
        return item.in_place_of(plugin, decode)
    except PLUGIN_FAULTS as error:
        raise CannotReplay(
            f"cannot make the plugin from {item.place}: {describe(error)}. A reproducer holds no "
            f"attributes, so make the object in a module and pass --plugin {ANYWHERE}."
        ) from error


def _how_to_load(plugin: Mapping[str, Any]) -> str:
    flag = flag_for(plugin)
    if plugin["installed"]:
        return f"{brief(plugin['origin'])} is not installed. Install it, or pass --plugin {flag}."
    if flag != ANYWHERE:
        return f"it is not installed. To import it, and so run its module, pass --plugin {flag}."
    return (
        "it cannot be imported by name, or only by running the script. "
        f"Put it in a module, and pass --plugin {flag}."
    )


def _options(saved: Mapping[str, Any], plugins: set[str], note: Note) -> dict[str, Any]:
    """Only switches, numbers and plain words are taken. Other text may name a file or a program."""
    options: dict[str, Any] = {}
    left_out = [name for name in saved.get("withheld") or () if _is_for(name, plugins)]
    for name, content in saved["options"].items():
        if name in ("verify", "require_patterns") or _is_for(name, plugins):
            try:
                options[name] = _option(name, content)
            except Exception:
                left_out.append(name)
    if left_out:
        note(
            f"Going on without the options {', '.join(left_out)}, whose text a reproducer does not "
            f"carry. To set them, use {ENVIRONMENT_VARIABLE}."
        )
    return options


def _is_for(option: str, plugins: set[str]) -> bool:
    return option.startswith("inductor.") or option.rpartition(".")[0] in plugins - {""}


def _option(name: str, content: Any) -> Any:
    value = graph.decode(content, {"enum": lambda parts: parts[1]})
    if name.startswith("inductor."):
        [number] = as_number(value)
        return number
    for item in leaves(list(value) if isinstance(value, (set, frozenset)) else value):
        is_word = isinstance(item, str) and re.fullmatch(r"[\w ,%+-]*|[\d.]+ ?[A-Za-z%]{,3}", item)
        is_plain = as_number(item) or isinstance(item, torch.dtype)
        if not (is_plain or (is_word and item.strip(". ")) or name == "require_patterns"):
            raise ValueError(name)
    return value


def _say_what_is_missing(missing: list[Missing], note: Note) -> None:
    if names := sorted({absent.name for absent in missing}):
        note(f"Not found here or not safe to call, so only shapes are replayed: {', '.join(names)}")
    flags = {flag_for({"object": absent.module}) for absent in missing} - {ANYWHERE}
    for flag in sorted(flags):
        note(f"To import the module that defines it, and so run that, pass --plugin {flag}.")
