"""Prints a report."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from fxgraft.explain import digest
from fxgraft.report import replay_advice

_STYLES = {"applied": "green", "failed": "bold red", "info": "cyan"}
_MARKS = {"weights": ("W", "blue"), "state": ("O", "cyan"), "gradient": ("G", "magenta")}
_MARKS |= {"saved": ("S", "yellow"), "temporary": ("t", "green"), "eager": ("e", "red")}
_COLUMNS, _ROWS = 64, 10
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_report(document: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)

    def say(*parts: str | tuple[str, str]) -> None:
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        spelled = (
            (printable(text).encode(console.encoding, "backslashreplace"), style)
            for text, style in styled
        )
        console.print(Text.assemble(*((t.decode(console.encoding), style) for t, style in spelled)))

    graphs = document["graphs"]
    if not graphs:
        say(digest.NO_GRAPHS)
    for number, graph in enumerate(graphs, start=1):
        say((f"\nGraph {number} of {len(graphs)}", "bold"), f"  {graph['source']}")
        if graph["error"]:
            say((f"  The compile stopped: {graph['error']}", "bold red"))
        if graph["cached"]:
            say(f"  {digest.FROM_CACHE}")
        for plugin, remarks in digest.by_plugin(graph).items():
            say((f"  {plugin}", "bold cyan"), ("" if remarks else "  nothing to report", "dim"))
            for remark, count in remarks:
                status = (f"    {digest.label(remark)}", _STYLES.get(remark["status"], "yellow"))
                say(status, f"  {remark['message']}", (f"  ({digest.notes(remark, count)})", "dim"))
                if place := remark["source"]:
                    say((f"      {place}  ", "dim"), document["sources"].get(place, ""))
                if advice := replay_advice(remark["data"]):
                    say(f"      {advice}")
        for title, before, after in digest.memories(graph):
            peaks = [digest.size(curve["peak_bytes"]) for curve in (before, after)]
            say(
                ("  Estimated peak memory", "bold"),
                f" ({title}): {peaks[0]} before, {peaks[1]} after",
            )
        if holders := digest.holders(graph.get("peak")):
            say(("  Alive at the peak", "bold"), f"  {digest.partition(graph)}")
        _list_holders(say, holders)
        if timings := digest.timings(graph):
            say(("  Time in each pass", "bold"))
        names = [t.name if t.name == t.plugin else f"{t.name} ({t.plugin})" for t in timings]
        for timing, name in zip(timings, names):
            check = f" (verify took {digest.duration(timing.verify_seconds)})"
            say(
                f"    {digest.duration(timing.seconds):>9}  {timing.where:<20} ",
                f"{name:<{max(map(len, names))}}  ",
                (timing.outcome + (check if timing.verify_seconds else ""), "dim"),
            )
    if step := document.get("step"):
        _print_step(say, step)


def _list_holders(say: Callable[..., None], holders: Sequence[Sequence[str]]) -> None:
    width = max((len(row[2]) for row in holders), default=0)
    for amount, state, shape, module, place in holders:
        say(f"    {amount:>10}  {state:<14} {shape:<{width}}  {module}  ", (place, "dim"))


def _print_step(say: Callable[..., None], step: Mapping[str, Any]) -> None:
    say(("\nThe last step", "bold"), f"  {digest.headline(step)}")
    layers = digest.layers(step)
    if layers and (top := max(totals := layers[-1][1], default=0)):
        edges = [len(totals) * column // _COLUMNS for column in range(_COLUMNS + 1)]
        spans = (range(a, max(a + 1, b)) for a, b in itertools.pairwise(edges))
        points = [max(span, key=totals.__getitem__) for span in spans]
        for row in range(_ROWS, 0, -1):
            level = top * (row - 0.5) / _ROWS
            cells = (
                next((_MARKS[role] for role, curve in layers if curve[point] >= level), " ")
                for point in points
            )
            say(f"  {digest.size(top * row / _ROWS) * (row % 5 == 0):>10} |", *cells)
        forward = round(_COLUMNS * min(1, max(0, step["backward_starts"])))
        backward = "backward" * (forward < _COLUMNS)
        say(f"  {'':>10} +{'forward':-^{forward}}{backward:=^{_COLUMNS - forward}}")
        for role, _ in reversed(layers):
            most = digest.size(max(step["curves"][role]))
            say(f"  {'':>10} ", _MARKS[role], f" {digest.NAMES[role]}, up to {most}")
    if holders := digest.holders(step):
        say(("  The largest tensors at the peak", "bold"))
        _list_holders(say, holders)
    if step["advice"]:
        say(("  What to set", "bold"))
    for advice in step["advice"]:
        say(f"    {digest.expectation(advice)}")
        say((f"      {digest.call(advice)}", "green"))
