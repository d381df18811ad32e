"""Lets the ranks of a process group agree, while they compile, on what all of them can drop.

Votes go through the group's key-value store. A collective would hang as soon as one rank took
its graph from a cache, or compiled it a second time.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import Any

import torch.distributed as dist

__all__ = ["unanimous"]

_PATIENCE_SECONDS = 60.0
_rounds: collections.Counter[tuple[Any, str]] = collections.Counter()
_results: ContextVar[dict[tuple[Any, str], set[int]] | None] = ContextVar("results", default=None)


@contextlib.contextmanager
def voting_once(results: dict[tuple[Any, str], set[int]]) -> Iterator[None]:
    """For one of several compiles of a graph, of which other ranks may need more or fewer."""
    token = _results.set(results)
    try:
        yield
    finally:
        _results.reset(token)


def unanimous(group_name: Any, subject: str, mine: Collection[int]) -> set[int]:
    """The items of ``mine`` that every rank of the group names in its vote on ``subject``.

    Every rank must vote, but one that names nothing does not wait. A rank that stays silent has
    loaded its graph from a cache, and is taken to run the same program as this one.
    """
    results = {} if (known := _results.get()) is None else known
    if (group_name, subject) not in results:
        results[group_name, subject] = _vote(group_name, subject, mine)
    return results[group_name, subject] & set(mine)


def _vote(group_name: Any, subject: str, mine: Collection[int]) -> set[int]:
    group = _resolve(group_name)
    if group is None or group.size() == 1 or dist.get_backend(group) == "fake":
        return set(mine)
    store = dist.distributed_c10d._get_process_group_store(group)
    _rounds[group_name, subject] += 1
    digest = hashlib.sha256(subject.encode()).hexdigest()
    prefix = f"fxgraft/{digest}/{_rounds[group_name, subject]}"
    store.set(f"{prefix}/{group.rank()}", json.dumps(sorted(mine)))
    if not mine:
        return set()

    keys = [f"{prefix}/{rank}" for rank in range(group.size())]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        if store.check([f"{prefix}/result"]):
            break
        time.sleep(0.05)
    votes = [json.loads(store.get(key)) for key in keys if store.check([key])]
    # The first count stands, so that ranks which saw different votes still act alike.
    count = json.dumps(sorted(set(mine).intersection(*votes)))
    return set(json.loads(store.compare_set(f"{prefix}/result", "", count))) & set(mine)


def _resolve(group_name: Any) -> Any:
    if not (isinstance(group_name, str) and dist.is_available() and dist.is_initialized()):
        return None
    try:
        return dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    except RuntimeError:
        return None
