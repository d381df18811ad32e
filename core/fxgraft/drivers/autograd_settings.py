"""Asks ``autograd_settings``, and holds the answers while one captured graph is compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule

from fxgraft.host.host import Host
from fxgraft.host.instruments import Site
from fxgraft.inductor.internals.settings import aot_settings

_SITE = Site("load", "forward")


@contextlib.contextmanager
def applied(host: Host, gm: GraphModule) -> Iterator[bool]:
    """Yields whether all hold: an environment variable can force one of the caches' switches."""
    answers = host.ask("autograd_settings", _SITE, {"gm": gm}, every=True)
    settings: dict[str, Any] = {}
    for answer in reversed(answers):
        settings |= answer.value
    config = aot_settings()
    with config.patch(settings):
        yield all(getattr(config, name) == value for name, value in settings.items())
