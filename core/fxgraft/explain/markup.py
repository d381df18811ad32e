"""Builds HTML in which every string is text, unless this module made it."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

from fxgraft.explain.terminal import printable


class Markup(str):
    """HTML that is safe as it stands."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """``tag("p.note", "text", title="t")``. Lists of children are flattened, and None is none."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    given = "".join(
        f' {key.replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{given}>{_join(children)}</{name}>")


def _text(value: Any) -> str:
    return html.escape(printable(f"{value:.2f}" if isinstance(value, float) else str(value)))


def _join(children: Iterable[Any]) -> str:
    parts = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(str(child))
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(_join(child))
        elif child is not None:
            parts.append(_text(child))
    return "".join(parts)
