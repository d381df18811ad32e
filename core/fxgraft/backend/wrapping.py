"""Puts around a compiled function what the passes have asked for at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxgraft.host.state import State
from fxgraft.inductor.gradients import spare_zeros
from fxgraft.inductor.saved_tensors import guard_saved


def wrap(compiled: Callable[..., Any], state: State) -> Callable[..., Any]:
    if state.guards:
        compiled = guard_saved(compiled, state.guards)
    if state.spared_outputs:
        compiled = spare_zeros(compiled, sorted(state.spared_outputs))
    return compiled
