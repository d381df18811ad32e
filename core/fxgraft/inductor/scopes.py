"""Changes to torch that hold only while one of our compiles runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch._functorch import config as functorch_config

from fxgraft.host.host import Host
from fxgraft.inductor import subclass_swap


@contextlib.contextmanager
def compiling(host: Host) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if host.implementations("rematerialize"):
            off = {"remat_using_tags_for_fwd_loss_bwd_graph": False}
            stack.enter_context(functorch_config.patch(off))  # type: ignore[attr-defined]
        if host.implementations("codegen_wrapper"):
            stack.enter_context(subclass_swap.asking(host))
        yield
