"""Says what a plugin cannot do in a compile that fxgraft's backend does not own."""

from __future__ import annotations

from collections.abc import Collection

from fxgraft.host.host import Host
from fxgraft.host.instruments import LOADING

_NEED_THE_BACKEND = ("autograd_settings", "codegen_wrapper", "rematerialize", "replace_outputs")


def leave_the_backend(host: Host, entry: str, also: Collection[str] = ()) -> None:
    """Turn off what needs to wrap the compile or its result, with a remark for each plugin."""
    why = f"{entry} has no hold on the compiled function"
    for hook in _NEED_THE_BACKEND:
        for plugin in host.implementers(hook):
            message = f"its hook {hook} cannot run, since {why}"
            host.remark(plugin.name, "declined", message, LOADING, data={"hook": hook})
    unavailable = ("propose_cuts", *_NEED_THE_BACKEND, "expect_zero_gradient", "precompute", *also)
    host.unavailable |= dict.fromkeys(unavailable, why)
