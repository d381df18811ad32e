"""What the terminal and the page both say of a graph: grouped remarks, times, peak memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fxgraft.explain.document import passes_of
from fxgraft.explain.step import ROLES

NO_GRAPHS = 'No graph reached the plugins. They see only what is compiled with backend="fxgraft".'
FROM_CACHE = "Loaded from the cache, so no pass after pre_grad ran on it."
NAMES = {
    "state": "optimizer state and other tensors",
    "gradient": "gradients",
    "eager": "eager code",
}
NAMES |= {"weights": "weights", "saved": "saved for the backward", "temporary": "temporaries"}
ESTIMATE = (
    "Estimated from the lifetimes of the graph's values. It leaves out the inputs, the "
    "parameters, and any scratch space that an op does not declare."
)


@dataclass
class Timing:
    """All the runs of one pass on one kind of graph: it runs on each body too."""

    name: str
    plugin: str
    where: str
    seconds: float = 0.0
    verify_seconds: float = 0.0
    changes: int = 0
    verified: int = 0

    @property
    def outcome(self) -> str:
        if not self.changes:
            return "no change"
        return "changed, verified" if self.verified >= self.changes else "changed"


def timings(graph: Mapping[str, Any]) -> list[Timing]:
    found: dict[tuple[str, str, str], Timing] = {}
    for stage, step in passes_of(graph):
        key = (step["name"], step["plugin"], where(stage))
        timing = found.setdefault(key, Timing(*key))
        timing.seconds += step["seconds"]
        timing.verify_seconds += step["verify_seconds"]
        timing.changes += step["changed"]
        timing.verified += step["changed"] and step["verified"]
    return list(found.values())


def by_plugin(graph: Mapping[str, Any]) -> dict[str, list[tuple[Any, int]]]:
    """Each plugin's remarks, with how often each was made. A silent plugin has none."""
    found: dict[str, dict[str, tuple[Any, int]]] = {name: {} for name in graph["plugins"]}
    for remark in graph["remarks"]:
        own, key = found.setdefault(remark["plugin"], {}), repr(remark)
        own[key] = remark, own.get(key, (None, 0))[1] + 1
    return {plugin: list(own.values()) for plugin, own in found.items()}


def label(remark: Mapping[str, Any]) -> str:
    if remark["status"] == "declined" and "pattern" in remark["data"]:
        return "nearest miss"
    return "unchecked" if "unchecked" in remark["data"] else remark["status"]


def notes(remark: Mapping[str, Any], count: int) -> str:
    parts = [where(remark), "cached" * remark["cached"], f"{count} times" * (count > 1)]
    return ", ".join(filter(None, parts))


def where(record: Mapping[str, Any]) -> str:
    return " ".join(dict.fromkeys(filter(None, (record["stage"], record["phase"]))))


def memories(graph: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """Titles with curves before and after: the whole step, and each later graph that changed."""
    joint = [stage for stage in graph["stages"] if stage["stage"] == "joint"][-1:]  # after bodies
    found = []
    for stage in graph["stages"]:
        before, after = stage["memory"]["before"], stage["memory"].get("after")
        if joint and stage is joint[0]:
            start, end = graph.get("untouched") or before, (graph.get("peak") or {}).get("curve")
            if end and (stage["phase"] != "joint" or end.get("backward_starts")):
                found.append(("the whole step", start, end))
            else:  # the backward was never compiled
                found.append(("the whole step, at the joint stage", start, after or before))
        elif stage["stage"] != "pre_grad" and after and after["peak_bytes"] != before["peak_bytes"]:
            found.append((where(stage), before, after))
    return found


def holders(peak: Mapping[str, Any] | None) -> list[tuple[str, str, str, str, str]]:
    """What is alive at the peak: its size, its state, its shape, its module and its line."""
    return [
        (
            size(r["bytes"]),
            f"{r['count']} {r['state']}",
            r.get("shape") or "",
            r["module"],
            r["source"],
        )
        for r in (peak or {}).get("holders", ())
        if r["bytes"]
    ]


def layers(step: Mapping[str, Any]) -> list[tuple[str, list[float]]]:
    """The curve of each role that has any memory, with all those below it added."""
    found: list[tuple[str, list[float]]] = []
    for role in ROLES:
        if any(size > 0 for size in step["curves"].get(role, ())):
            below = found[-1][1] if found else itertools.repeat(0)
            found.append((role, [max(0, a) + b for a, b in zip(step["curves"][role], below)]))
    return found


def headline(step: Mapping[str, Any]) -> str:
    text = f"All tensors take {size(step['peak_bytes'])} at its peak, by the generated code"
    if step.get("measured_bytes"):
        return f"{text}, and {size(step['measured_bytes'])} as measured."
    if step["is_out_of_memory"]:
        calls = f"{step['calls']} compiled call{'s' * (step['calls'] != 1)}"
        return f"The script ran out of memory in it, having begun {calls}. {text} of those alone."
    return f"{text}. The step did not end."


def expectation(advice: Mapping[str, Any]) -> str:
    return (
        f"{advice['purpose'].capitalize()}, expect about {size(advice['bytes'])} in all, "
        f"{size(advice['step_bytes'])} of it in the step, and {advice['time']:.2f} of the time:"
    )


def call(advice: Mapping[str, Any]) -> str:
    return f'torch.compile(model, backend="fxgraft", options={advice["options"]})'


def partition(graph: Mapping[str, Any]) -> str:
    saved, again, tiled = (
        size(graph["peak"][f"{k}_bytes"]) for k in ("saved", "recomputed", "tiled")
    )
    return f"In all, {saved} is saved for the backward, {again} is recomputed and {tiled} is tiled."


def size(count: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
