"""The two ways to run plugins without fxgraft's backend. Each loads Inductor when it is called."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule

Program = TypeVar("Program", "ExportedProgram", "GraphModule")


def transform(program: Program, options: Mapping[str, Any] | None = None) -> Program:
    """A copy of ``program`` after the plugins. A remark names each stage that cannot run."""
    return importlib.import_module("fxgraft.backend.transforming").transform(program, options)


def inductor_config(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Inductor settings that run the plugins, for ``torch.compile(fn, options=...)``."""
    return importlib.import_module("fxgraft.backend.settings").inductor_config(options)
