"""Changes to torch that hold only while one of our compiles runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._functorch import config as functorch_config

from fxgraft.backend.seams import REMAT_SETTING
from fxgraft.host.host import Host


@contextlib.contextmanager
def compiling(host: Host) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if host.implementers("rematerialize"):
            stack.enter_context(functorch_config.patch({REMAT_SETTING: False}))  # type: ignore[attr-defined]
        if host.implementers("codegen_wrapper"):
            from fxgraft.backend import subclass_swap

            stack.enter_context(subclass_swap.asking(host))
        yield
