"""Turns ``mode=`` and the "inductor" option into checked patches of Inductor's config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_origin

from torch._inductor import config, list_mode_options

from fxgraft.errors import OptionError, brief, suggest
from fxgraft.values import convert


def config_patches(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    patches: dict[str, Any] = {}
    if mode is not None:
        modes = list_mode_options()
        if mode not in modes:
            raise OptionError(f"unknown mode {mode!r}. {suggest(mode, modes)}")
        patches |= modes[mode]
    known = config._config  # type: ignore[attr-defined]
    for given, value in options.items():
        name = str(given).replace("-", "_")
        if name not in known:
            raise OptionError(f"unknown Inductor option {given!r}. {suggest(name, known)}")
        kind = known[name].value_type
        # Text may come from the environment. Other values are checked where the type is plain.
        if isinstance(value, str) or (get_origin(kind) is None and kind in (bool, int, float, str)):
            try:
                value = convert(value, kind)
            except ValueError as error:
                raise OptionError(
                    f"bad value {brief(value)} for Inductor option {given!r}: {error}"
                ) from None
        patches[name] = value
    return patches
