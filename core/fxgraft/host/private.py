"""Tells what may go into a file for strangers from what may be a secret.

Switches, numbers and choices may. Free text may not, since it could be a token or a path.
"""

from __future__ import annotations

import dataclasses
import enum
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from fxgraft.answers import STAGES
from fxgraft.host.host import Host
from fxgraft.host.options import given_again
from fxgraft.inductor.internals.pytree import tree_map_only
from fxgraft.values import InBytes, Repeated, convert

WITHHELD = "<withheld>"
_SHORTEST_SECRET = 3


def public_options(host: Host) -> dict[str, Any]:
    """The options of Inductor and of the plugins that were set, and are no secret."""
    found: dict[str, Any] = {}
    for name, value in host.options.inductor.items():
        found |= {f"inductor.{name}": number for number in as_number(value)}
    for plugin in host.known:
        given = host.settings.of_plugin(plugin.name)
        for field in dataclasses.fields(plugin.options) if plugin.options and given else ():
            # repr=False is how a dataclass says that a field is not to be shown.
            if field.name in given and field.repr:
                value = given_again(plugin.options, field.name)
                kind = typing.get_type_hints(type(plugin.options))[field.name]
                if value == field.default or _is_public(value, kind):
                    found[f"{plugin.name}.{field.name}"] = _spelled(value)
    return found


def as_number(value: Any) -> list[Any]:
    """The switch or the number that ``value`` is or spells, in a list. Empty if it is neither."""
    if value is None or isinstance(value, (bool, int, float)):
        return [value]
    if isinstance(value, str) and re.fullmatch(r"(?i)true|false|yes|no|on|off|\d{1,9}", value):
        return [int(value) if value.isdecimal() else convert(value, bool)]
    return []


def _is_public(value: Any, kind: Any) -> bool:
    if isinstance(value, (tuple, list, set, frozenset)):
        return all(_is_public(item, kind) for item in value)
    if value is None or isinstance(value, (bool, int, float, enum.Enum)):
        return True
    if not isinstance(value, str):
        return False
    return value in (*STAGES, *_choices(kind)) or bool(re.fullmatch(r"[\d.]+ ?%", value))


def _choices(kind: Any) -> Iterator[Any]:
    for part in typing.get_args(kind):
        yield from [part] if typing.get_origin(kind) is Literal else _choices(part)


def _spelled(value: Any) -> Any:
    """As a person would type it, so that reading it takes none of the plugin's classes."""
    if isinstance(value, (tuple, list, set, frozenset)):
        return list(map(_spelled, value))
    if isinstance(value, InBytes):
        return f"{value}B"
    return value.name if isinstance(value, enum.Enum) else value


def private_options(host: Host) -> dict[str, Any]:
    """The other options of Inductor and of the plugins, as they were given."""
    given = {f"inductor.{name}": value for name, value in host.options.inductor.items()}
    public = public_options(host)
    return {k: value for k, value in {**given, **host.settings.others}.items() if k not in public}


def secrets_of(host: Host) -> set[str]:
    """The text in the private options, and in the attributes of plugins that are objects."""
    values = [v.values if isinstance(v, Repeated) else v for v in private_options(host).values()]
    for plugin in host.known:
        if not isinstance(plugin.namespace, (types.ModuleType, type)):
            attributes = getattr(plugin.namespace, "__dict__", {}).items()
            values += [value for name, value in attributes if not name.startswith("fxgraft_")]
    return {text for value in values for text in _texts(value)}


def _texts(value: Any, depth: int = 4) -> Iterable[str]:
    """Only so deep, because an attribute may hold itself."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list, set, frozenset)) and depth:
        return [text for item in value for text in _texts(item, depth - 1)]
    return [value] if isinstance(value, str) else []


def redacted(value: Any, secrets: Iterable[str]) -> Any:
    """A JSON value without the secrets that its text quotes, as an error's message may."""
    long = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in (secret for secret in long if secret in text):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", WITHHELD, text)
        return text

    return tree_map_only(str, redact, value)
