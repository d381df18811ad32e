"""Drives ``codegen_wrapper``: asks about each subclass, then for the wrapper, and reports both."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from fxgraft.answers import Refuse
from fxgraft.context import Answer
from fxgraft.drivers.generated import Generated, load
from fxgraft.host.asking import Question
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Site
from fxgraft.inductor.frames import log_source
from fxgraft.report import Status
from fxgraft.wrappers import Layout, Spec, Subclass

HOOK = "codegen_wrapper"
STAGE = "wrapper"
FALLBACK = "so torch's own wrapper runs"


def generate(host: Host, spec: Spec, phase: str, **provided: Any) -> Generated | None:
    """The first valid answer to ``spec``, compiled; None if torch's own wrapper must run."""
    return _Wrapper(host, Site(STAGE, phase)).run(spec, provided)


def decline(host: Host, phase: str, reason: str) -> None:
    """Say why nobody was asked, in the name of the plugin that has the last word."""
    for plugin in host.implementers(HOOK)[-1:]:
        host.remark(plugin.name, "declined", f"{reason}, {FALLBACK}", Site(STAGE, phase))


class _Wrapper:
    def __init__(self, host: Host, site: Site) -> None:
        self._host, self._site = host, site
        # A model has hundreds of tensors of one type, and the report should say each thing once.
        self._pieces: dict[tuple[str, type], tuple[Spec, Generated]] = {}
        self._said: set[tuple[str, str]] = set()

    def run(self, spec: Spec, provided: dict[str, Any]) -> Generated | None:
        while True:
            failed = len(self._host.state.failed)
            self._pieces.clear()
            inputs = tuple(self._with_pieces(layout, "flatten") for layout in spec.inputs)
            outputs = tuple(self._with_pieces(layout, "rebuild") for layout in spec.outputs)
            whole = self._ask(dataclasses.replace(spec, inputs=inputs, outputs=outputs), provided)
            # A plugin that has failed is out of the compile, with the answers that it gave before.
            if not self._pieces or len(self._host.state.failed) == failed:
                break
        for asked, piece in self._pieces.values():
            if whole is not None:
                self._report(asked, piece)
            else:
                message = f"no plugin wrote the wrapper that would call its {_title(asked)}"
                self._remark(piece.plugin, "declined", f"{message}, {FALLBACK}")
        if whole is not None:
            self._report(spec, whole)
        return whole

    def _with_pieces(self, layout: Any, kind: str) -> Any:
        """``layout``, with the function of each plugin that takes over a subclass in it."""
        if not isinstance(layout, Subclass):
            return layout
        parts = {name: self._with_pieces(part, kind) for name, part in layout.parts.items()}
        layout = dataclasses.replace(layout, parts=parts)
        if kind == "flatten":
            spec = Spec("flatten", inputs=(layout,))
        else:
            spec = Spec("rebuild", outputs=(layout,))
        piece = self._ask(spec, {})
        if piece is None:
            return layout
        self._pieces.setdefault((piece.filename, layout.type), (spec, piece))
        function: dict[str, Any] = {kind: piece.function}
        return dataclasses.replace(layout, **function)

    def _ask(self, spec: Spec, provided: dict[str, Any]) -> Generated | None:
        loaded: list[Generated] = []

        def accept(answer: Answer) -> bool:
            if isinstance(answer.value, Refuse):
                self._remark(answer.plugin, "declined", answer.value.reason)
            else:
                loaded.append(load(answer.value, spec, answer.plugin, provided))
            return True

        Question(self._host, HOOK, self._site).put({"spec": spec}, accept)
        return next(iter(loaded), None)

    def _report(self, spec: Spec, code: Generated) -> None:
        log_source(f"fxgraft_{spec.kind}_wrapper", code.text)
        data = {"kind": spec.kind, "filename": code.filename, "source": code.text}
        self._host.remark(
            code.plugin, "applied", f"wrote the {_title(spec)}", self._site, data=data
        )
        for instrument in self._host.instruments:
            edit = Edit(code.plugin, "the generated code", "")
            instrument.after_unchecked_edit(self._site, edit, "it is no change to a graph")

    def _remark(self, plugin: str, status: Status, message: str) -> None:
        if (plugin, message) not in self._said:
            self._said.add((plugin, message))
            self._host.remark(plugin, status, message, self._site)


def _title(spec: Spec) -> str:
    if spec.subclass is not None:
        return f"code to {spec.kind} a {spec.subclass.type.__name__}"
    title = {
        "forward": "forward wrapper",
        "unwrap": "wrapper of the backward's inputs",
        "wrap": "wrapper of the gradients",
    }[spec.kind]
    names = dict.fromkeys(t.__name__ for t in _types((*spec.inputs, *spec.outputs)))
    return f"{title} for {', '.join(names)}" if names else title


def _types(layouts: Iterable[Layout]) -> Iterator[type]:
    for layout in layouts:
        if isinstance(layout, Subclass):
            yield layout.type
            yield from _types(layout.parts.values())
