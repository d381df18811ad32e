"""Changes to torch that hold only while one of our compiles runs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from torch._functorch import config as functorch_config

from fxgraft.host.host import Host
from fxgraft.inductor.seams import REMAT_SETTING


@contextlib.contextmanager
def compiling(host: Host, missing: Collection[str] = ()) -> Iterator[None]:
    """``missing`` names the seams that this torch lacks. There, torch does the job itself."""
    with contextlib.ExitStack() as stack:
        if host.implementations("rematerialize") and not {"rematerialize", "joint"} & {*missing}:
            stack.enter_context(functorch_config.patch({REMAT_SETTING: False}))  # type: ignore[attr-defined]
        if host.implementations("codegen_wrapper") and "forward_wrapper" not in missing:
            from fxgraft.inductor import subclass_swap

            stack.enter_context(subclass_swap.asking(host))
        yield
