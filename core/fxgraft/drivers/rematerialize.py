"""Asks ``rematerialize`` about graphs that no partitioner will see."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from torch.fx import GraphModule

from fxgraft.drivers.steps import driver
from fxgraft.host.asking import Question
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Site
from fxgraft.host.transaction import attempt

HOOK = "rematerialize"


def steps(host: Host) -> Iterator[Step]:
    if host.implementers(HOOK):
        yield driver(host, HOOK, "joint", _run)


def _run(host: Host, site: Site, gm: GraphModule) -> bool:
    answered: set[str] = set()

    def edit(plugin: Plugin) -> Any:
        question = Question(host, HOOK, site, among=[plugin], on_failure=_to_the_transaction)
        if (answer := question.put({"gm": gm}, bool)) is None:
            return None
        answered.add(plugin.name)
        if isinstance(answer.value, GraphModule) and answer.value is not gm:
            gm.graph = answer.value.graph
        return answer.value

    for plugin in host.implementers(HOOK) if site.phase == "inference" else ():
        changed = attempt(host, plugin, HOOK, site, gm, partial(edit, plugin))
        if changed or answered - host.state.failed:
            return changed
    return False


def _to_the_transaction(plugin: str, error: BaseException) -> NoReturn:
    raise error
