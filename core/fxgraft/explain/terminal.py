"""Prints a report."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from fxgraft.explain import digest
from fxgraft.report import replay_advice

_STYLES = {"applied": "green", "failed": "bold red", "info": "cyan"}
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
        if holders := digest.holders(graph):
            say(("  Alive at the peak", "bold"), f"  {digest.partition(graph)}")
        for amount, state, module, place in holders:
            say(f"    {amount:>10}  {state:<14} {module}  ", (place, "dim"))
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
