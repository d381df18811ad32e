"""Picks the fastest of several ways to do one piece of work on this CPU, by timing them once.

The ways may round differently. So the winner is stored in Inductor's cache folder, and later runs
on the same kind of machine repeat the first run's results.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import json
import logging
import platform
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from time import perf_counter

import torch

from fxgraft.formats import write_whole
from fxgraft.inductor.meters import unseen
from fxgraft.inductor.saving import cache_folder

VERSION = 1
_MARGIN = 0.9
"""A way replaces the default only if it takes at most this share of the default's time."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 5, 40, 1.0
_AGREEING, _AGREEMENT = 3, 1.05
"""Load only ever adds time. A way's best time is trusted once this many runs come this close."""
_HOPELESS = 4
"""The time of a way that is this many times slower than the best need not be exact."""
_MOST_REMEMBERED, _LONGEST_FILE = 1024, 1 << 16

_winners: dict[tuple[object, ...], str] = {}
_lock = threading.Lock()


def fastest(kind: str, ways: Mapping[str, Callable[[], object]]) -> str:
    """The name of the way to use for this ``kind`` of work. The first way is the default.

    Each way does the same sample of the work on the CPU, in a few milliseconds, and may be called
    many times. None is called if the answer is known, or under deterministic algorithms.
    """
    if len(ways) == 1 or torch.are_deterministic_algorithms_enabled():
        return next(iter(ways))
    key = (kind, torch.get_num_threads(), *ways)
    with _lock:  # two measurements at once would slow each other
        if key not in _winners:
            if len(_winners) >= _MOST_REMEMBERED:
                del _winners[next(iter(_winners))]
            _winners[key] = _load_or_measure(f"{key} on {_machine()}", ways)
        return _winners[key]


def _load_or_measure(subject: str, ways: Mapping[str, Callable[[], object]]) -> str:
    from torch._inductor import config

    name = hashlib.sha256(subject.encode()).hexdigest()[:32]
    path = cache_folder() / "fxgraft" / "fastest" / f"{name}.json"
    uses_files = not config.force_disable_caches
    if uses_files and (stored := _load(path, ways)):
        return stored
    with unseen():
        seconds, is_trusted = _measure(ways)
    default, best = next(iter(ways)), min(seconds, key=seconds.__getitem__)
    winner = best if seconds[best] <= _MARGIN * seconds[default] else default
    logging.getLogger("fxgraft").debug("chose %s for %s: %s", winner, subject, seconds)
    if uses_files:
        # Another rank may have measured meanwhile, and all should compute alike.
        if stored := _load(path, ways):
            return stored
        if is_trusted:
            record = {"version": VERSION, "winner": winner, "subject": subject, "seconds": seconds}
            _store(path, json.dumps(record))
    return winner


def _measure(ways: Mapping[str, Callable[[], object]]) -> tuple[dict[str, float], bool]:
    """Each way's best time, and whether those can be trusted. The ways take turns."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    deadline, is_trusted = perf_counter() + _MOST_SECONDS, False
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name, way in ways.items():
            start = perf_counter()
            way()
            bisect.insort(times[name], perf_counter() - start)
        if rounds >= _FEWEST_ROUNDS:
            hopeless = _HOPELESS * min(found[0] for found in times.values())
            contenders = (found for found in times.values() if found[0] < hopeless)
            is_trusted = all(found[_AGREEING - 1] <= _AGREEMENT * found[0] for found in contenders)
            if is_trusted or perf_counter() > deadline:
                break
    return {name: found[0] for name, found in times.items()}, is_trusted


def _load(path: Path, names: Collection[str]) -> str | None:
    """A file that is missing, damaged or of another version only costs a measurement."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        with path.open() as file:
            record = json.loads(file.read(_LONGEST_FILE))
        if record["version"] == VERSION and record["winner"] in names:
            return record["winner"]
    return None


def _store(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text)


@functools.cache
def _machine() -> str:
    """Machines that share a cache folder may have one processor name and yet differ."""
    traits: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    features = sorted(
        name if value is True else f"{name}={value}" for name, value in traits.items() if value
    )
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {platform.machine()}, {vectors}, {' '.join(features)}"
