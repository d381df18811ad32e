"""How tools such as ``verify``, ``explain`` and reproducers attach to a host."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from fxgraft.errors import FxgraftError
from fxgraft.graph.snapshot import Snapshot
from fxgraft.host.ordering import Ordered


@dataclass(frozen=True)
class Site:
    """Where in a compile the host is."""

    stage: str = ""
    phase: str = ""


LOADING = Site("load")


class Edit(NamedTuple):
    plugin: str
    label: str
    source: str
    tolerance: float | None = None
    """The error that a lossy edit has declared."""
    came: Sequence[Node] = ()
    went: Sequence[Node] = ()
    """The nodes of one rewrite. Empty for a whole pass."""
    corrects: bool = False
    """Whether the graph before it was wrong."""


class Failure(NamedTuple):
    plugin: str
    message: str
    source: str
    cause: BaseException | None


class Rejected(FxgraftError):
    """An instrument has found an edit to be wrong."""

    edit: Edit


class Instrument:
    """Each method does nothing unless it is overridden."""

    def around_stage(self, site: Site, gm: GraphModule) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def around_step(
        self, step: Ordered, site: Site, gm: GraphModule
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def before_edits(self, site: Site, before: Snapshot) -> None:
        """A transaction begins."""

    def after_edit(self, site: Site, edit: Edit) -> None:
        """A plugin has changed the graph."""

    def after_unchecked_edit(self, site: Site, edit: Edit, reason: str) -> None:
        """A plugin has made a change that no transaction covers, for this reason."""

    def before_commit(self, site: Site) -> None:
        """The edited graph has passed the host's checks. Raise ``Rejected`` to roll it back."""

    def on_failure(self, site: Site, failure: Failure) -> Mapping[str, Any]:
        """Return what to add to the data of the "failed" remark."""
        return {}
