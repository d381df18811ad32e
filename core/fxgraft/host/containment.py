"""The one door for failures, and the report that they go to."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any, TypeGuard

from fxgraft.errors import CompileError, PluginError
from fxgraft.host.instruments import Failure, Instrument, Rejected, Site
from fxgraft.host.journal import Journal
from fxgraft.host.options import HostOptions
from fxgraft.host.state import State
from fxgraft.report import Remark, Status, replay_advice

# A module that calls sys.exit() must not end the user's training run.
PLUGIN_FAULTS = (Exception, SystemExit)


class _Raised(PluginError):
    """A failure under ``on_error="raise"``, on its way out through the passes that asked."""


def is_fatal(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether it is meant to stop the compile."""
    return isinstance(error, (CompileError, _Raised))


class Containment:
    """The part of a host that takes remarks and failures."""

    def __init__(self, options: HostOptions, journal: Journal, source: str) -> None:
        self.options, self.journal, self.source = options, journal, source
        self.state = State()
        self.instruments: list[Instrument] = []

    def remark(
        self,
        plugin: str,
        status: Status,
        message: str,
        site: Site,
        *,
        source: str = "",
        data: Mapping[str, Any] | None = None,
    ) -> None:
        source = source or self.source
        self.journal.add(
            Remark(plugin, status, message, source, False, site.stage, site.phase, data or {})
        )

    def fail(
        self,
        plugin: str,
        message: str,
        site: Site,
        *,
        source: str = "",
        cause: BaseException | None = None,
        data: Mapping[str, Any] | None = None,
    ) -> None:
        """Take ``plugin`` out of this compile and report why, or raise if the user asked to."""
        if is_fatal(cause):
            raise cause
        self.state.failed.add(plugin)
        source, data = source or self.source, dict(data or {})
        if cause is not None and not isinstance(cause, Rejected):
            data["traceback"] = "".join(traceback.format_exception(cause))
        for instrument in self.instruments:
            data |= instrument.on_failure(site, Failure(plugin, message, source, cause))
        remark = Remark(plugin, "failed", message, source, False, site.stage, site.phase, data)
        self.journal.add(remark, warn=self.options.on_error == "warn")
        if self.options.on_error == "raise":
            raise _Raised(f"plugin {remark}\n{replay_advice(data)}".rstrip()) from cause
