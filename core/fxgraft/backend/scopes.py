"""Changes to torch that hold only while one of our compiles runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._functorch import config as functorch_config

from fxgraft.backend.seams import REMAT_SETTING
from fxgraft.graph.source import noting_reads
from fxgraft.host.host import Host


@contextlib.contextmanager
def compiling(host: Host, settings: dict[str, bool]) -> Iterator[None]:
    """``settings`` are further ones of AOTAutograd."""
    if host.implementers("rematerialize"):
        settings = settings | {REMAT_SETTING: False}
    with contextlib.ExitStack() as stack:
        stack.enter_context(functorch_config.patch(settings))  # type: ignore[attr-defined]
        stack.enter_context(noting_reads(lambda: setattr(host.state, "reads_modules", True)))
        if host.implementers("codegen_wrapper"):
            from fxgraft.backend import subclass_swap

            stack.enter_context(subclass_swap.asking(host))
        yield
