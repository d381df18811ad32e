"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import collections
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from fxgraft.explain import digest
from fxgraft.explain.charts import memory_chart, step_chart, timeline_chart
from fxgraft.explain.document import passes_of
from fxgraft.explain.markup import Markup, tag
from fxgraft.report import replay_advice

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_ROWS = {"-": "div.removed", "+": "div.added", "@": "div.gap"}
_BADGES = {status: f"span.badge.{status}" for status in ("applied", "failed", "info")}
_OPEN_UP_TO = 120
"""A longer diff starts folded."""
_BLOCK = 200
"""The browser lays out a block of this many rows only when it scrolls into view."""


def page(document: Mapping[str, Any]) -> str:
    command, graphs = shlex.join(document["command"]), document["graphs"]
    style = Markup(resources.files(__package__).joinpath("page.css").read_text())
    facts = [f"{name} {version}" for name, version in document["versions"].items()]
    if document["exit_code"]:
        facts.append(f"the script exited with {document['exit_code']}")
    body = tag(
        "body",
        tag("h1", "fxgraft explain ", tag("code", command)),
        tag("p.note", ", ".join(facts)),
        _step(document["step"], document["sources"]) if document.get("step") else None,
        _overview(graphs) if graphs else tag("p", digest.NO_GRAPHS),
        (_graph(number, graph, document["sources"]) for number, graph in enumerate(graphs, 1)),
    )
    head = tag("head", _HEAD, tag("title", f"fxgraft explain {command}"), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _table(headings: list[str], rows: Any) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scroll", tag("table", head, body))


def _tensors(holders: Any, sources: Mapping[str, str]) -> Markup:
    rows = ([*cells, _source(place, sources)] for *cells, place in holders)
    return _table(["Size", "Tensors", "Shape", "Module", "Line"], rows)


def _step(step: Mapping[str, Any], sources: Mapping[str, str]) -> Iterator[Markup]:
    yield tag("h2", "The last step")
    yield tag("p", digest.headline(step))
    yield tag("p.legend", (tag(f"span.{r}", digest.NAMES[r]) for r, _ in digest.layers(step)))
    yield tag("div.scroll", step_chart(step))
    if holders := digest.holders(step):
        yield tag("h3", "The largest tensors at the peak")
        yield _tensors(holders, sources)
    if step["advice"]:
        yield tag("h3", "What to set")
    for advice in step["advice"]:
        yield tag("p", digest.expectation(advice))
        yield tag("pre", digest.call(advice))


def _overview(graphs: list[Any]) -> Markup:
    rows = []
    for number, graph in enumerate(graphs, 1):
        counts = collections.Counter(remark["status"] for remark in graph["remarks"])
        peaks = [
            f"{digest.size(before['peak_bytes'])} → {digest.size(after['peak_bytes'])}"
            for _, before, after in digest.memories(graph)[:1]
        ]
        rows.append(
            [
                tag("a", f"Graph {number}", href=f"#graph-{number}"),
                _place(graph["source"]),
                [_badge(status, f"{count} {status}") for status, count in sorted(counts.items())],
                peaks,
                digest.duration(sum(timing.seconds for timing in digest.timings(graph))),
            ]
        )
    return _table(["", "Starts at", "Remarks", "Estimated peak", "Time in passes"], rows)


def _badge(status: str, text: str) -> Markup:
    return tag(_BADGES.get(status, "span.badge.declined"), text)


def _place(place: str) -> Markup:
    return tag("span.place", os.path.basename(place), title=place)


def _source(place: str, sources: Mapping[str, str]) -> Markup | None:
    return tag("div.source", _place(place), tag("code", sources.get(place))) if place else None


def _graph(number: int, graph: Mapping[str, Any], sources: Mapping[str, str]) -> Markup:
    return tag(
        "section",
        tag("h2", f"Graph {number}"),
        _source(graph["source"], sources),
        tag("p.error", f"The compile stopped: {graph['error']}") if graph["error"] else None,
        tag("p", digest.FROM_CACHE) if graph["cached"] else None,
        _memory(graph),
        _holders(graph, sources),
        _remarks(graph, sources),
        _times(graph),
        _diffs(graph, sources),
        id=f"graph-{number}",
    )


def _memory(graph: Mapping[str, Any]) -> Iterator[Markup]:
    for title, before, after in (memories := digest.memories(graph)):
        yield tag("h3", f"Memory: {title}")
        yield tag(
            "p.legend",
            tag("span.before", f"before, peak {digest.size(before['peak_bytes'])}"),
            tag("span.after", f"after, peak {digest.size(after['peak_bytes'])}"),
        )
        yield tag("div.scroll", memory_chart(before, after))
    if memories:
        yield tag("p.note", digest.ESTIMATE)


def _holders(graph: Mapping[str, Any], sources: Mapping[str, str]) -> Iterator[Markup]:
    if holders := digest.holders(graph.get("peak")):
        yield tag("h3", "Alive at the peak")
        yield _tensors(holders, sources)
        yield tag("p.note", digest.partition(graph))


def _remarks(graph: Mapping[str, Any], sources: Mapping[str, str]) -> Iterator[Markup]:
    grouped = digest.by_plugin(graph)
    yield tag("h3", "What each plugin did")
    for plugin, remarks in grouped.items():
        if remarks:
            yield tag("h4", plugin)
        for remark, count in remarks:
            content = tag(
                "div",
                tag(
                    "p",
                    remark["message"],
                    " ",
                    tag("span.note", f"({digest.notes(remark, count)})"),
                ),
                _source(remark["source"], sources),
                _details(remark["data"]),
            )
            yield tag("div.remark", _badge(remark["status"], digest.label(remark)), content)
    if silent := [plugin for plugin, remarks in grouped.items() if not remarks]:
        yield tag("p.note", f"Nothing to report: {', '.join(silent)}")


def _details(given: Mapping[str, Any]) -> Iterator[Markup]:
    data = dict(given)
    if advice := replay_advice(data):
        yield tag("pre", advice)
    if chart := timeline_chart(data.get("timeline")):
        del data["timeline"]
        yield tag("div.scroll", chart)
    if isinstance(data.get("source"), str):
        yield tag("details", tag("summary", "Generated source"), tag("pre", data.pop("source")))
    if data:
        text = json.dumps(data, indent=2, ensure_ascii=False)
        yield tag("details", tag("summary", "Data"), tag("pre", text))


def _times(graph: Mapping[str, Any]) -> Iterator[Markup]:
    if not (timings := digest.timings(graph)):
        return
    longest = max(1e-9, *(timing.seconds for timing in timings))
    rows = []
    for timing in timings:
        bar = tag("span.bar", style=f"width:{timing.seconds / longest * 8:.2f}em")
        check = f" (verify took {digest.duration(timing.verify_seconds)})"
        outcome = timing.outcome + (check if timing.verify_seconds else "")
        time = [tag("span.time", digest.duration(timing.seconds)), bar]
        rows.append([timing.name, timing.plugin, timing.where, outcome, time])
    yield tag("h3", "Time in each pass")
    yield _table(["Pass", "Plugin", "Stage", "Outcome", "Time"], rows)


def _diffs(graph: Mapping[str, Any], sources: Mapping[str, str]) -> Iterator[Markup]:
    changed = [(stage, step) for stage, step in passes_of(graph) if step["changed"]]
    if changed:
        yield tag("h3", "What each pass changed")
    for stage, step in changed:
        marks = collections.Counter(row[0] for row in step["diff"])
        summary = tag(
            "summary",
            tag("b", step["name"]),
            f" on {digest.where(stage)}, {stage['nodes']} nodes ",
            tag("span.added", f"+{marks['+']}"),
            tag("span.removed", f"-{marks['-']}"),
        )
        rows = list(_diff_rows(step["diff"], sources))
        blocks = [tag("div.block", rows[i : i + _BLOCK]) for i in range(0, len(rows), _BLOCK)]
        content = tag("div.rows", blocks) if rows else tag("p.note", "No call differs.")
        yield tag("details.diff", summary, content, open="" if len(rows) <= _OPEN_UP_TO else None)


def _diff_rows(diff: list[list[str]], sources: Mapping[str, str]) -> Iterator[Markup | None]:
    shown = None
    for mark, text, place, *_ in diff:
        if mark == "@":
            shown = None
        elif mark != " " and place and place != shown:
            yield _source(shown := place, sources)
        yield tag(_ROWS.get(mark, "div"), f"{'⋯' if mark == '@' else mark} {text}")
