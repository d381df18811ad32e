"""The page's charts, as SVG: memory over the step, and the timeline of an overlap."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fxgraft.explain.digest import NAMES, duration, layers, size
from fxgraft.explain.markup import Markup, tag
from fxgraft.formats import conform

_WIDTH, _LEFT, _RIGHT = 960, 110, 950
_TOP, _BOTTOM = 12.0, 200.0
_SPANS = [{"start_us": float, "end_us": float, "label": str}]
_SCHEDULE = {"total_us": float, "exposed_us": float, "compute": _SPANS, "communication": _SPANS}


def _x(fraction: float) -> float:
    return _LEFT + fraction * (_RIGHT - _LEFT)


def _round_up(count: float) -> float:
    """To a size whose quarters are round numbers."""
    step = 2 ** max(2, int(count).bit_length() - 3)
    return -(-count // step) * step


def _axes(peak: float) -> tuple[list[Markup], Callable[[float], float]]:
    """The grid of a chart of memory, and the height of any size in it."""
    most = _round_up(max(peak, 4))

    def y(count: float) -> float:
        return _BOTTOM - count / most * (_BOTTOM - _TOP)

    parts = []
    for quarter in range(5):
        level = y(most * quarter / 4)
        parts.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=level, y2=level))
        parts.append(tag("text.end", size(most * quarter / 4), x=_LEFT - 8, y=level + 4))
    return parts, y


def step_chart(step: Mapping[str, Any]) -> Markup:
    curves = layers(step)
    parts, y = _axes(max((max(curve, default=0) for _, curve in curves), default=0))
    for role, live in reversed(curves):
        steps = "".join(f"V{y(n):.1f}H{_x((i + 1) / len(live)):.1f}" for i, n in enumerate(live))
        area = f"M{_LEFT} {_BOTTOM}{steps}V{_BOTTOM}"
        parts.append(tag(f"path.mark.{role}", tag("title", NAMES[role]), d=area))
    start = min(1, max(0, step["backward_starts"]))
    parts.append(tag("text.middle", "forward", x=_x(start / 2), y=_BOTTOM + 20))
    parts.append(
        tag("text.middle", "backward" * (start < 1), x=_x((1 + start) / 2), y=_BOTTOM + 20)
    )
    return tag("svg", parts, viewBox=f"0 0 {_WIDTH} 228", role="img", aria_label="Memory by role")


def memory_chart(before: Mapping[str, Any], after: Mapping[str, Any]) -> Markup:
    parts, y = _axes(max(before["peak_bytes"], after["peak_bytes"]))
    for name, curve in (("before", before), ("after", after)):
        live = curve["live_bytes"]
        steps = "".join(f"V{y(n):.1f}H{_x((i + 1) / len(live)):.1f}" for i, n in enumerate(live))
        title = tag("title", f"{name}: peak {size(curve['peak_bytes'])}")
        parts.append(tag(f"path.{name}", title, d=f"M{_LEFT} {_BOTTOM}{steps}V{_BOTTOM}"))
        if start := curve.get("backward_starts"):
            parts.append(tag(f"path.mark.{name}", d=f"M{_x(start):.1f} {_BOTTOM + 2}l-5 9h10z"))
    caption = "ops, in the order of each graph"
    if before.get("backward_starts"):
        caption += "; a triangle marks the first use of the upstream gradient"
    parts.append(tag("text.middle", caption, x=_x(0.5), y=_BOTTOM + 28))
    return tag("svg", parts, viewBox=f"0 0 {_WIDTH} 234", role="img", aria_label="Memory in use")


def timeline_chart(timeline: Any) -> Markup | None:
    """None unless the data is a schedule before and a schedule after."""
    try:
        conform(timeline, {"before": _SCHEDULE, "after": _SCHEDULE}, "timeline")
    except ValueError:
        return None
    total = max(timeline["before"]["total_us"], timeline["after"]["total_us"], 1e-3)
    parts = []
    for top, name in ((0, "before"), (84, "after")):
        schedule = timeline[name]
        times = [duration(schedule[key] / 1e6) for key in ("total_us", "exposed_us")]
        heading = f"{name}: {times[0]}, with {times[1]} of communication exposed"
        parts.append(tag("text.strong", heading, x=_LEFT, y=top + 14))
        for y, lane in ((top + 22, "compute"), (top + 46, "communication")):
            parts.append(tag("text.end", lane, x=_LEFT - 8, y=y + 14))
            parts.append(tag("rect.lane", x=_LEFT, y=y, width=_RIGHT - _LEFT, height=20))
            for span in schedule[lane]:
                start, end = _x(span["start_us"] / total), _x(span["end_us"] / total)
                length = duration((span["end_us"] - span["start_us"]) / 1e6)
                title = tag("title", f"{span['label']}: {length}")
                width = max(0.75, end - start - 0.5)
                parts.append(tag(f"rect.{lane}", title, x=start, y=y, width=width, height=20))
    for fraction, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        parts.append(tag(f"text.{anchor}", duration(total * fraction / 1e6), x=_x(fraction), y=168))
    label = "Estimated timeline"
    return tag("svg.timeline", parts, viewBox=f"0 0 {_WIDTH} 174", role="img", aria_label=label)
