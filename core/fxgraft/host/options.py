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
from fxgraft.values import convert

ENVIRONMENT_VARIABLE = "FXGRAFT_OPTIONS"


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
        own_names = names(HostOptions)
        own: dict[str, Any] = {}
        others: dict[str, Any] = {}
        inductor: dict[str, Any] = {}
        for layer in (parse(os.environ.get(ENVIRONMENT_VARIABLE, "")), given or {}):
            for key, value in layer.items():
                name = str(key)
                if name == "inductor":
                    inductor |= _converted(name, value, dict)
                elif isinstance(value, Mapping) and not (name in own_names or "." in name):
                    others |= {f"{name}.{option}": item for option, item in value.items()}
                elif name.startswith("inductor."):
                    inductor[name.removeprefix("inductor.")] = value
                elif name in own_names:
                    own[name] = value
                else:
                    others[name] = value
        return cls(build(HostOptions, own | {"inductor": inductor}), others)

    def of_plugin(self, plugin: str) -> dict[str, Any]:
        parts = ((name.rpartition("."), value) for name, value in self.others.items())
        return {option: value for (owner, _, option), value in parts if owner == plugin}

    def check_owners(self, plugins: Iterable[str], valid: Iterable[str]) -> None:
        """Raise for an option that belongs to none of ``plugins``."""
        known = set(plugins)
        choices = [*names(HostOptions), *valid]
        for name in self.others:
            if name.rpartition(".")[0] not in known:
                # A bare field name is nearer to its full name than spelling distance says.
                nearest = [c for c in choices if c.endswith(f".{name}")] or choices
                raise OptionError(
                    f"unknown option {name!r}. {suggest(name, nearest)} "
                    "Inductor's own options go under 'inductor'."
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
            return dict(json.loads(text))
        except RecursionError:
            raise OptionError(f"{ENVIRONMENT_VARIABLE} is nested too deeply") from None
        except ValueError as error:
            raise OptionError(f"{ENVIRONMENT_VARIABLE} is not valid JSON: {error}") from None
    head, *pairs = re.split(r"(?:^|[,;\s])\s*([\w.\-]+)\s*=", text)
    if head.strip(",; \t\r\n"):
        raise OptionError(
            f"cannot read {brief(head.strip())} in {ENVIRONMENT_VARIABLE}: expected name=value, "
            "as in 'chunking.chunk_bytes=64MiB, on_error=raise'"
        )
    return {name: value.strip(",; \t\r\n'\"") for name, value in zip(pairs[::2], pairs[1::2])}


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
            raise OptionError(f"unknown option '{prefix}{name}'. {suggest(prefix + name, valid)}")
    if schema is None:
        return None
    kinds = typing.get_type_hints(schema)
    converted = {name: _converted(prefix + name, v, kinds[name]) for name, v in values.items()}
    try:
        return schema(**converted)
    except ValueError as error:
        given = ", ".join(f"{prefix}{name}={value!r}" for name, value in values.items())
        raise OptionError(f"bad value in {given}: {error}") from None


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return convert(value, kind)
    except RecursionError:
        raise OptionError(f"the value of the option {name!r} is nested too deeply") from None
    except ValueError as error:
        raise OptionError(f"bad value {brief(value)} for option {name!r}: {error}") from None
