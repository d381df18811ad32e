"""Names functions, classes and modules, and finds them again without running a stranger's code."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

from fxgraft.host.discovery import entry_points

SCRIPT = "__main__"
MOVED = {
    "fxgraft.answers:Answer": "fxgraft:Answer",
    "fxgraft.graph.memory:live_bytes": "fxgraft.graph:live_bytes",
    "fxgraft.host.context": "fxgraft.context",
    "fxgraft.host.values": "fxgraft.values",
    "fxgraft.inductor.draws:is_opaque": "fxgraft.graph:is_custom_op",
    "fxgraft.inductor.effects": "fxgraft.graph",
    "fxgraft.inductor.fakes": "fxgraft.graph",
    "fxgraft.inductor.modes": "fxgraft.graph.modes",
    **{
        f"fxgraft.inductor.nodes:{name}": f"fxgraft.graph:{name}"
        for name in ("flops", "group_size", "guess_size", "launches_kernel", "operands", "tensors")
    },
    "fxgraft.inductor.sizes": "fxgraft.graph",
    "fxgraft.inductor.sizes:SizeNodes": "fxgraft.graph.editor:SizeNodes",
    "fxgraft.patterns.effects:written_by": "fxgraft.graph:written",
    "fxgraft.regions.contraction:ordering_edges": "fxgraft.graph:ordering_edges",
    "fxgraft_budget.end_run.default": "fxgraft.materialize.default",
    "fxgraft_chunking.keep.default": "fxgraft.keep.default",
}
"""Where to find the modules, the ops and the ``module:name`` paths that earlier releases saved."""
_ALWAYS = ("torch", "fxgraft", "builtins", "math", "types", "_operator")


class Unsavable(Exception):
    """A value has no form in a reproducer."""


def name_of(value: Any) -> str:
    """``module:attribute``, or just the name of a module."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    module = getattr(value, "__module__", None) or "builtins"
    for attribute in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        try:
            if operator.attrgetter(attribute)(sys.modules[module]) is value:
                return f"{module}:{attribute}"
        except (AttributeError, KeyError):
            pass
    return global_name_of(value)


def global_name_of(value: Any) -> str:
    """The name of a global that holds ``value``, near its class or in the script."""
    for module in (getattr(value, "__module__", None) or SCRIPT, SCRIPT):
        for name, held in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if held is value:
                return f"{module}:{name}"
    label = getattr(value, "__qualname__", f"a {type(value).__name__}")
    raise Unsavable(f"{label} cannot be imported by name")


class Importer:
    """Looks a name up in torch, in fxgraft, in the installed plugins and in ``modules``.

    Importing a module runs it, so it imports only fxgraft's own. Any other must be loaded already.
    """

    def __init__(self, modules: Iterable[str] = ()) -> None:
        names = (*_ALWAYS, *modules, *(point.module for point in entry_points()))
        self._packages = {name.partition(".")[0] for name in names}

    def __call__(self, name: str) -> Any:
        module, _, attribute = MOVED.get(name, name).partition(":")
        module = MOVED.get(module, module)
        package = module.partition(".")[0]
        if package == "fxgraft":
            importlib.import_module(module)
        if package not in self._packages or module not in sys.modules:
            raise LookupError(f"the module {module} is not loaded")
        # Unlike getattr, this runs no property and no lazy import.
        parts = attribute.split(".") if attribute else []
        return functools.reduce(inspect.getattr_static, parts, sys.modules[module])
