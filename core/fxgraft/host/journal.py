"""The remarks of one compile, on their way to reports, observers, the log and warnings."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence

from fxgraft.errors import PluginWarning
from fxgraft.report import Recorder, Remark, replay_advice

log = logging.getLogger("fxgraft")


class Journal:
    def __init__(self, observe: Callable[[Remark], None], warned: set[str] | None) -> None:
        """``warned`` names the plugins that the user has been warned about already.

        Graphs of one ``torch.compile`` call share it, so that graph breaks add no warnings.
        """
        self.remarks: list[Remark] = []
        self.recorder = Recorder()
        self.keep: Callable[[], None] = lambda: None
        """Puts the latest remarks in the cache entry that is being made, if there is one."""
        self._observe = observe
        self.warned = set() if warned is None else warned
        self._held: list[tuple[Remark, bool]] | None = None

    def add(self, remark: Remark, *, warn: bool = True) -> None:
        if self._held is not None:
            self._held.append((remark, warn))
            return
        self.remarks.append(remark)
        self.recorder.add(remark)
        # Whoever asks for verify must hear what it let through, with no report open too.
        log.log(logging.WARNING if "unchecked" in remark.data else logging.INFO, "%s", remark)
        if warn and remark.status == "failed" and remark.plugin not in self.warned:
            self.warned.add(remark.plugin)
            warnings.warn(
                f"fxgraft plugin {remark}. The compile goes on without it. Set "
                f"disable=[{remark.plugin!r}] to silence this, or on_error='raise' to debug it."
                f"\n{replay_advice(remark.data)}".rstrip(),
                PluginWarning,
                stacklevel=1,
            )
        self._observe(remark)

    def withdraw(self, remarks: Sequence[Remark]) -> None:
        """Take these out of the reports, because the compile that made them was abandoned."""
        own = set(map(id, remarks))
        for listed in (self.remarks, *(report.remarks for report in self.recorder.reports())):
            listed[:] = [remark for remark in listed if id(remark) not in own]

    def reinstate(self, remarks: Sequence[Remark]) -> None:
        self.remarks += remarks
        for remark in remarks:
            self.recorder.add(remark)

    def publish(self, remark: Remark, *, keep: bool = False) -> None:
        """For a remark of the compiled function, of which there may be any number."""
        self.remarks += [remark] * keep
        remark.publish()
        self._observe(remark)

    @contextlib.contextmanager
    def held(self) -> Iterator[list[tuple[Remark, bool]]]:
        """Delay remarks to the end of the block, which may take some out of the list."""
        outer = self._held
        held = self._held = []
        try:
            yield held
        finally:
            self._held = outer
            for remark, warn in held:
                self.add(remark, warn=warn)
