"""Puts a host together with fxgraft's drivers and instruments."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from fxgraft.drivers import match_pattern, rematerialize
from fxgraft.drivers.outputs import OutputDriver
from fxgraft.explain.trace import Trace, begin_trace
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Instrument
from fxgraft.reproducers.save import Reproducers
from fxgraft.verify.instrument import Verification
from fxgraft.verify.verifier import Verifier


class StandardHost(Host):
    verifier: Verifier | None = None
    trace: Trace | None = None
    stages_run = 0
    """It stays as it is during a compile that comes from the cache."""

    @functools.cached_property
    def outputs(self) -> OutputDriver:
        return OutputDriver()

    def _make_instruments(self) -> Sequence[Instrument]:
        instruments: list[Instrument] = []
        if self.options.verify:
            self.verifier = Verifier()
            instruments.append(Verification(self, self.verifier))
        if self.options.reproducers:
            instruments.append(Reproducers(self))
        return instruments

    def drivers(self) -> Iterator[Step]:
        if self.goal is not None:
            from fxgraft.planner.steps import steps

            yield from steps(self)
        yield from rematerialize.steps(self)
        yield from match_pattern.steps(self)
        yield from self.outputs.steps(self)

    def fork(self, source: str) -> StandardHost:
        """A host for a piece of this one's graph. What this one has reported is not said again."""
        host = self._another(source)
        host.journal.withdraw(host.journal.remarks)
        host.state.failed |= self.state.failed
        host.unavailable |= self.unavailable
        host.given_sizes = self.given_sizes
        host.attach_explain()
        return host

    def _another(self, source: str) -> StandardHost:
        return StandardHost(self.given, source=source, warned=self.journal.warned)

    def attach_explain(self) -> None:
        """Record this compile, if ``fxgraft explain`` is running."""
        verifier = self.verifier or Verifier()
        self.trace = begin_trace(self, lambda: (verifier.seconds, verifier.passed))
        self.instruments += [self.trace] if self.trace else []
