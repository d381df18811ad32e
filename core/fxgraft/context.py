"""The ``ctx`` that a pass or a hook receives: its options, and its way to talk to the host."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxgraft.report import Status


@dataclass(frozen=True)
class Answer:
    """What ``ctx.ask`` returns: an answer to a hook, and the plugin that gave it."""

    value: Any
    plugin: str


class Context(abc.ABC):
    """One plugin's view of one stage of a compile. The host makes these."""

    options: Any
    """An instance of this plugin's ``plugin_options`` dataclass, or None."""
    stage: str
    phase: str
    """What the graph holds: "forward", "backward", "joint" (both) or "inference".

    An "inference" graph is one that autograd does not partition, so a whole training step traced
    as one graph is one too. At the pre_grad stage the phase is "forward".
    """

    @property
    @abc.abstractmethod
    def compile_options(self) -> dict[str, Any]:
        """The host's options and those set for a plugin, in a form that ``torch.compile`` takes.

        "enable" names every optional plugin that is on.
        """

    @property
    @abc.abstractmethod
    def is_planned(self) -> bool:
        """Whether a memory budget has this graph planned, so that ``memory_offers`` is asked."""

    @abc.abstractmethod
    def memory_room(self) -> int | None:
        """The bytes that a pass may add to the peak and stay within the budget; None with none."""

    @abc.abstractmethod
    def assume(self, condition: Any) -> None:
        """Say that a choice suits only sizes at which this condition holds, as it does now.

        The host compiles again for a call that breaks it, and Dynamo gets no guard. The code must
        still be right for such a call, since the host stops after a few compiles.
        """

    @abc.abstractmethod
    def is_answered(self, hook: str) -> bool:
        """Whether any plugin of this compile implements ``hook``."""

    @abc.abstractmethod
    def module_path(self, node: Node) -> str:
        """The innermost module that made ``node``, named as in ``named_modules()``.

        The root's name is empty. A node of the backward has that of its forward.
        """

    @abc.abstractmethod
    def remark(
        self,
        status: Status,
        message: str,
        node: Node | None = None,
        *,
        on_behalf_of: str | None = None,
        **data: Any,
    ) -> None:
        """Add to the report. ``node`` gives the source line; ``data`` must be JSON values.

        ``on_behalf_of`` names the plugin whose quiet refusal turned out to matter. A "failed"
        remark is a failure like any other, of this plugin or of one that has answered it.
        """

    @abc.abstractmethod
    def ask(self, hook: str, *, quiet: bool = False, **arguments: Any) -> Answer | None:
        """Ask the plugins in order and return the first answer, or None if there is none.

        A ``Refuse`` is returned as the answer's value. It also becomes a "declined" remark,
        unless ``quiet``: use that to probe, where a refusal costs the user nothing.
        """

    @abc.abstractmethod
    def ask_all(self, hook: str, *, quiet: bool = False, **arguments: Any) -> list[Answer]:
        """As ``ask``, but every plugin is asked, also after a ``Refuse``. None is no answer."""

    @abc.abstractmethod
    def reject(self, answer: Answer, reason: str, node: Node | None = None) -> None:
        """Report that ``answer`` is invalid. Its plugin fails, and is not asked again."""

    @abc.abstractmethod
    def expect_zero_gradient(self, tangent: Node) -> None:
        """Say that this tangent of a joint graph is large, and that callers rarely supply it.

        The host then spares the memory of autograd's zeros where it can, and
        ``fxgraft.inductor.gradients.is_zero_gradient`` recognises them without reading them.
        """

    @abc.abstractmethod
    def guard_saved(self, position: int, shared_with: Node, copy_bytes: int = 0) -> None:
        """Say that this output of a forward is saved, and shares memory with an input or a result.

        The backward then raises if the caller has written that tensor in between. One of up to
        ``copy_bytes`` is copied after each forward instead.
        """
