"""The options of one compile: the host's own and each plugin's, from code and the environment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fxgraft.errors import OptionError, PluginError, brief, suggest
from fxgraft.values import InBytes, Repeated, convert, last, means_default, require_unit, says_none

ENVIRONMENT_VARIABLE = "FXGRAFT_OPTIONS"
UNIT_BELOW = "unit_below"
"""In the metadata of a size: a bare number below this is refused, since it lacks its unit."""


@dataclass(frozen=True)
class HostOptions:
    disable: tuple[str, ...] = field(default=(), metadata={"help": "plugins to leave out"})
    enable: tuple[str, ...] = field(default=(), metadata={"help": "optional plugins to turn on"})
    only: tuple[str, ...] | None = field(
        default=None, metadata={"help": "the installed plugins to use; None means the usual ones"}
    )
    plugins: tuple[Any, ...] = field(
        default=(), metadata={"help": "extra plugins for this compile: objects or module names"}
    )
    on_error: Literal["warn", "raise"] = field(
        default="warn", metadata={"help": "what to do when a plugin fails"}
    )
    require_patterns: tuple[str, ...] = field(
        default=(), metadata={"help": "patterns that must match, or the compile fails"}
    )
    inductor: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "Inductor's own options"}
    )
    verify: bool = field(
        default=False, metadata={"help": "check each change's numbers against the graph before it"}
    )
    reproducers: bool = field(
        default=True, metadata={"help": "when a plugin fails, save a file that replays it"}
    )
    reproducer_dir: str | Path | None = field(
        default=None, metadata={"help": "where to save those; None means in Inductor's cache"}
    )

    def in_cache_key(self) -> dict[str, Any]:
        """The options that the key does not already hold through the plugins or Inductor."""
        covered = ("disable", "enable", "only", "plugins", "inductor")
        return {name: getattr(self, name) for name in names(self) if name not in covered}


@dataclass(frozen=True)
class Settings:
    """The host's options, converted, and the rest as given: they need their plugin's types."""

    host: HostOptions
    others: Mapping[str, Any]

    @classmethod
    def read(cls, given: Mapping[str, Any] | None) -> Settings:
        """Merge the environment's options with ``given``, which wins."""
        if not isinstance(given, Mapping | None):
            raise OptionError(f"options must be a dict, not {given!r}")
        typed = parse(os.environ.get(ENVIRONMENT_VARIABLE, ""))
        own_names = names(HostOptions)
        own: dict[str, Any] = {}
        others: dict[str, Any] = {}
        inductor: dict[str, Any] = {}
        for name, value in (_flat(typed) | _flat(given or {})).items():
            if name.startswith("inductor."):
                inductor[name.removeprefix("inductor.")] = last(value)
            elif name in own_names:
                own[name] = value
            else:
                others[name] = value
        return cls(build(HostOptions, own | {"inductor": inductor}), others)

    def of_plugin(self, plugin: str) -> dict[str, Any]:
        parts = ((name.rpartition("."), value) for name, value in self.others.items())
        return {option: value for (owner, _, option), value in parts if owner == plugin}

    def sets(self, plugin: str) -> bool:
        """Whether one of the plugin's options is given a value. None is no value."""
        return not all(map(says_none, self.of_plugin(plugin).values()))

    def strays(self, plugins: Iterable[str]) -> list[str]:
        """The options that belong to none of ``plugins``."""
        known = set(plugins)
        return [name for name in self.others if name.rpartition(".")[0] not in known]

    def refuse(self, name: str, plugins: Iterable[str], valid: Iterable[str]) -> typing.NoReturn:
        """Raise for a stray option. ``valid`` has the full names of the plugins' options."""
        choices, value = [*names(HostOptions), *valid], self.others[name]
        if plugin := {known.lower(): known for known in plugins}.get(name.lower()):
            own = [choice for choice in choices if choice.startswith(f"{plugin}.")]
            advice = _switch(plugin, value) or suggest(name, own or ["enable"])
            raise OptionError(f"{name!r} is a plugin, and not an option. {advice}")
        # A bare field name is nearer to its full name than spelling distance says.
        nearest = [c for c in choices if c.endswith(f".{name}")] or choices
        raise OptionError(
            f"unknown option {name!r}. {suggest(name, nearest)} "
            "Inductor's own options go under 'inductor'."
        )


def _flat(layer: Mapping[Any, Any]) -> dict[str, Any]:
    """Each option by its full name. Those of a plugin or of Inductor may come in a dict."""
    own, flat = names(HostOptions), {}
    for key, given in layer.items():
        name = str(key)
        parts = given.values if isinstance(given, Repeated) else (given,)
        if name == "inductor":
            parts = tuple(_converted(name, part, dict | None, {}) or {} for part in parts)
        elif name in own or "." in name or not all(isinstance(part, Mapping) for part in parts):
            flat[name] = given
            continue
        flat |= _gathered((f"{name}.{k}", value) for part in parts for k, value in part.items())
    return flat


def _gathered(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Like ``dict``, but a name that comes again does not lose its earlier values."""
    found: dict[str, list[Any]] = {}
    for name, value in pairs:
        found.setdefault(name, []).append(value)
    return {name: Repeated(tuple(v)) if len(v) > 1 else v[0] for name, v in found.items()}


def _switch(plugin: str, value: Any) -> str:
    """The advice for one who tries to turn a plugin on or off with a boolean."""
    try:
        option, state = ("enable", "on") if convert(value, bool) else ("disable", "off")
    except ValueError:
        return ""
    return (
        f"Did you mean {option!r}? To turn it {state}, pass {{{option!r}: [{plugin!r}]}}, "
        f"or {option}={plugin} in the environment."
    )


@contextlib.contextmanager
def mention_environment() -> Iterator[None]:
    """A mistake may be in the environment, where the user would not think to look."""
    try:
        yield
    except OptionError as error:
        text = os.environ.get(ENVIRONMENT_VARIABLE)
        if not text or ENVIRONMENT_VARIABLE in str(error):
            raise
        raise OptionError(f"{error} ({ENVIRONMENT_VARIABLE} is set to {brief(text)}.)") from None


def parse(text: str) -> dict[str, Any]:
    """Read ``name=value, name=item,item`` or a JSON object."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=_gathered)
        except RecursionError:
            raise OptionError(f"{ENVIRONMENT_VARIABLE} is nested too deeply") from None
        except ValueError as error:
            raise OptionError(f"{ENVIRONMENT_VARIABLE} is not valid JSON: {error}") from None
    head, *pairs = re.split(r"(?:^|[,;\s])\s*([\w.\-]+)\s*=", text)
    if head.strip(",; \t\r\n"):
        raise OptionError(
            f"cannot read {brief(head.strip())} in {ENVIRONMENT_VARIABLE}: expected name=value, "
            "as in 'enable=lazy, chunking.chunk_bytes=64MiB'"
        )
    return _gathered(zip(pairs[::2], (value.strip(",; \t\r\n'\"") for value in pairs[1::2])))


def names(options: Any) -> list[str]:
    """The option names of a dataclass or an instance of one; none for ``None``."""
    return [] if options is None else [f.name for f in dataclasses.fields(options) if f.init]


def check_schema(schema: Any) -> Any:
    """Return ``schema`` if it is a frozen dataclass that has a default for every field."""
    is_class = isinstance(schema, type) and dataclasses.is_dataclass(schema)
    if not (is_class and schema.__dataclass_params__.frozen):
        raise PluginError(f"plugin_options must return a frozen dataclass type, not {schema!r}")
    typing.get_type_hints(schema)
    schema()
    return schema


def build(schema: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Convert ``values`` to the field types of ``schema``, and make an instance."""
    for name in values:
        if name not in names(schema):
            valid = [prefix + known for known in names(schema)]
            is_switch = prefix and name in ("enable", "enabled", "on")
            advice = is_switch and _switch(prefix.removesuffix("."), values[name])
            advice = advice or suggest(prefix + name, valid)
            raise OptionError(f"unknown option '{prefix}{name}'. {advice}")
    if schema is None:
        return None
    kinds = typing.get_type_hints(schema)
    metadata = {field.name: field.metadata for field in dataclasses.fields(schema)}
    converted = {
        name: _converted(prefix + name, value, kinds[name], metadata[name])
        for name, value in values.items()
        if not means_default(value, kinds[name])
    }
    try:
        return schema(**converted)
    except ValueError as error:
        given = ", ".join(f"{prefix}{name}={last(value)!r}" for name, value in values.items())
        raise OptionError(f"bad value in {given}: {error}") from None


def given_again(options: Any, name: str) -> Any:
    """A converted option, in a form that converts to the same value."""
    value = getattr(options, name)
    [field] = (field for field in dataclasses.fields(options) if field.name == name)
    is_small = type(value) is int and 0 < value < field.metadata.get(UNIT_BELOW, 0)
    return InBytes(value) if is_small else value


def _converted(name: str, value: Any, kind: Any, metadata: Mapping[str, Any]) -> Any:
    try:
        require_unit(value, metadata.get(UNIT_BELOW, 0))
        return convert(value, kind)
    except RecursionError:
        raise OptionError(f"the value of the option {name!r} is nested too deeply") from None
    except ValueError as error:
        purpose = f" It is {metadata['help']}." if {UNIT_BELOW, "help"} <= set(metadata) else ""
        problem = f"bad value {brief(last(value))} for option {name!r}: {error}{purpose}"
        raise OptionError(problem) from None
