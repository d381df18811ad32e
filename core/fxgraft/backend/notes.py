"""Keeps in a file what a compile has learned from work that no cache of Inductor's holds."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config

from fxgraft.formats import write_whole
from fxgraft.graph import Mode
from fxgraft.inductor.saving import cache_folder

T = TypeVar("T")


def remembered(
    key: str | None,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    make: Callable[[], Any],
    read: Callable[[Any], T],
) -> T:
    """``read(make())``, where ``make`` gives JSON. ``key`` describes the graph, if anything can."""
    with config.patch(dict(patches)):
        is_on = config.fx_graph_cache and not config.force_disable_caches
        name = _digest(key, inputs) if key and is_on else None
    if name is None:
        return read(make())
    path = cache_folder() / "fxgraft" / "plans" / f"{name}.json"
    # A file that is missing or damaged only costs the time to make it again.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return read(json.loads(path.read_bytes()))
    if made := make():
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps(made))
    return read(made)


def _digest(key: str, inputs: Sequence[Any]) -> str:
    """``key`` covers fxgraft's own source, so the files need no version."""
    layouts = [
        (type(x).__name__, x.dtype, x.device, x.shape, x.stride(), x.requires_grad)
        if isinstance(x, torch.Tensor)
        else str(x)
        for x in inputs
    ]
    settings = (config.save_config_portable(), functorch_config.save_config_portable())  # type: ignore[attr-defined]
    plain = [{k: v for k, v in each.items() if " at 0x" not in repr(v)} for each in settings]
    state = (torch.__version__, torch.get_num_threads(), Mode.current())
    return hashlib.sha256(repr((key, layouts, plain, state)).encode()).hexdigest()[:32]
