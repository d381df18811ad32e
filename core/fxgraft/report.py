"""Remarks, and ``record()``, which collects them from every compile inside a block."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["applied", "declined", "failed", "info"]


@dataclass(frozen=True)
class Remark:
    """One thing that a plugin did, declined to do, failed at, or has to tell."""

    plugin: str
    status: Status
    message: str
    source: str = ""
    """``file:line`` in the user's model, or empty if the graph has no source lines."""
    cached: bool = False
    """Whether it was replayed from a cache entry, with no pass run."""
    stage: str = ""
    phase: str = ""
    data: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Details for programs, as JSON values."""

    def __str__(self) -> str:
        notes = [self.source] if self.source else []
        notes += ["backward"] if self.phase == "backward" else []
        notes += ["cached"] if self.cached else []
        suffix = f" ({', '.join(notes)})" if notes else ""
        return f"{self.plugin} {self.status}: {self.message}{suffix}"

    def publish(self) -> None:
        """Report something that happened at run time, where a plugin has no ``ctx``.

        It goes to the log and to every ``record()`` block that is open now. Blocks of other
        threads count too, because autograd may run a backward on a thread of its own.
        """
        logging.getLogger("fxgraft").info("%s", self)
        for report in list(_open_reports):
            report.remarks.append(self)


def replay_command(path: str, plugin: object = None) -> str:
    flags = ["--plugin", plugin] if isinstance(plugin, str) else []
    return shlex.join([sys.executable, "-m", "fxgraft", "replay", os.path.abspath(path), *flags])


def replay_advice(data: Mapping[str, Any]) -> str:
    """What to tell the user of the reproducer that a "failed" remark's data names."""
    if "reproducer_error" in data:
        return f"No reproducer could be saved: {data['reproducer_error']}"
    if "reproducer" not in data:
        return ""
    if not os.path.exists(str(data["reproducer"])):
        return f"Its reproducer {data['reproducer']} is gone. fxgraft explain would save it again."
    # Not data["replay"], because a stranger's report could hold any command there.
    return f"Replay it with: {replay_command(str(data['reproducer']), data.get('replay_plugin'))}"


class Report:
    """The remarks of one ``record()`` block, in the order in which they were made."""

    def __init__(self) -> None:
        self.remarks: list[Remark] = []

    def __str__(self) -> str:
        return "\n".join(map(str, self.remarks)) or "no remarks"


_recording: ContextVar[tuple[Report, ...]] = ContextVar("fxgraft_recording", default=())
_open_reports: list[Report] = []
"""The open blocks of all threads."""


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collect the remarks of this thread's compiles in the block, and any made at run time."""
    report = Report()
    token = _recording.set((*_recording.get(), report))
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)
        _recording.reset(token)


class Recorder:
    """Delivers one compile's remarks.

    It remembers the blocks that were open at the start, because autograd may compile the
    backward on a thread of its own.
    """

    def __init__(self) -> None:
        self._at_start = _recording.get()

    def reports(self) -> list[Report]:
        known = dict.fromkeys((*self._at_start, *_recording.get()))
        return [report for report in known if report in _open_reports]

    def add(self, remark: Remark) -> None:
        for report in self.reports():
            report.remarks.append(remark)
