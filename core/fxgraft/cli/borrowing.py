"""Lets ``fxgraft explain`` see the step of a script that does not name fxgraft as its backend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def borrowing() -> Iterator[None]:
    """``torch.compile`` with no backend compiles with Inductor, as it would, and is followed.

    If a script has compiled nothing by its first training call, that one call is compiled too.
    """
    compile_, module = torch.compile, torch.nn.Module
    call = module.__call__

    def stop_looking() -> None:
        module.__call__ = call  # type: ignore[method-assign]

    @functools.wraps(compile_)
    def compile_followed(*args: Any, **kwargs: Any) -> Any:
        from fxgraft.backend.entry import followed_inductor

        stop_looking()
        kwargs.setdefault("backend", followed_inductor)
        return compile_(*args, **kwargs)

    def call_first(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if not (self.training and trains):
            return call(self, *args, **kwargs)
        return compile_followed(self)(*args, **kwargs)

    torch.compile, module.__call__ = compile_followed, call_first  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.compile = compile_
        stop_looking()
