"""The grad and autocast state that each node of a pre_grad graph runs under."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxgraft.inductor.internals.modes import enters_autocast, exits_autocast, sets_grad_mode

MODE = "fxgraft_mode"
"""The key in ``node.meta``. A node that switches the mode holds the one that follows it."""

_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu", "mtia", "xla")


class Mode(NamedTuple):
    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """The devices on which autocast is on, each with its dtype."""
    epoch: int = 0
    """Counts the switches of state that are not understood, so that no match spans one."""

    @classmethod
    def current(cls) -> Mode:
        enabled = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in enabled)
        return cls(torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        wanted, now = dict(self.autocast), dict(Mode.current().autocast)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in wanted | now:
                # The cache would hand out casts that no recording has seen being made.
                scope = torch.autocast(device, wanted.get(device), device in wanted, False)
                stack.enter_context(scope)
            yield


def mode_of(node: Node) -> Mode | None:
    """None in a graph from after autograd. A new node has the mode of the one before it."""
    if MODE not in next(iter(node.graph.nodes)).meta:
        return None
    while MODE not in node.meta:
        node = node.prev
    return node.meta[MODE]


def under_mode_of(node: Node) -> contextlib.AbstractContextManager[None]:
    mode = mode_of(node)
    return contextlib.nullcontext() if mode is None else mode.entered()


class ModeTracker:
    """Follows the switches in one of Dynamo's graphs without running them."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._outer: dict[Node, Mode] = {}

    def step(self, node: Node) -> Mode:
        if node.op == "call_function" and node.meta.get("example_value") is None:
            self.mode = self._after(node, self.mode)
        return self.mode

    def _after(self, node: Node, mode: Mode) -> Mode:
        args: Any = node.args
        if sets_grad_mode(node.target):
            return mode._replace(grad=bool(args[0]))
        if enters_autocast(node.target):
            self._outer[node] = mode
            device, dtype, enabled = args[:3]
            devices = dict(mode.autocast)
            dtype = dtype or devices.get(device) or torch.get_autocast_dtype(device)
            devices.pop(device, None)
            if enabled:
                devices[device] = dtype
            return mode._replace(autocast=tuple(sorted(devices.items())))
        if exits_autocast(node.target) and args[0] in self._outer:
            return mode._replace(autocast=self._outer[args[0]].autocast)
        if all("example_value" not in source.meta for source in node.all_input_nodes):
            return mode._replace(epoch=mode.epoch + 1)
        return mode
