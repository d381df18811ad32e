"""The one adapter to Inductor: a custom pass that runs the user's own passes, then a stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch._inductor import custom_graph_pass
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

_INFERENCE_AWARE = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())


def phase_of(arguments: Mapping[str, Any]) -> str:
    """That of the graph for which Inductor's inner compile gets these keyword arguments."""
    if arguments.get("is_backward"):
        return "backward"
    return "inference" if arguments.get("is_inference") else "forward"


class StagePass(CustomGraphPass):
    """Takes the place of whatever the user had set at a seam, since torch 2.11 takes no lists."""

    def __init__(
        self,
        run: Callable[[Graph], None],
        key: Callable[[], str | None],
        users: Any,
        is_inference: Callable[[], bool],
    ) -> None:
        self._run, self._key, self._is_inference = run, key, is_inference
        self._users = list(users) if isinstance(users, (list, tuple)) else [users] if users else []

    def __call__(self, graph: Graph) -> None:
        for user in self._users:
            if isinstance(user, _INFERENCE_AWARE):
                user(graph, is_inference=self._is_inference())
            else:
                user(graph)
        self._run(graph)

    def uuid(self) -> Any:
        """None turns caching off, as it does for a user's pass that has no uuid."""
        ids = [user.uuid() if isinstance(user, CustomGraphPass) else None for user in self._users]
        return (key, *ids) if (key := self._key()) and all(ids) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> StagePass:
        # Inductor copies its config, and a plugin may hold a lock or a model.
        return self
