"""Describes the names that the docs show. Run as a script, it prints that as JSON."""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re

import fxgraft
from fxgraft import hookspecs
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.cli.main import COMMANDS

# These add passes only when they are set.
_ALL_PASSES = {"patterns.remove_dead_code": True, "patterns.reorder_for_locality": True}
_ALL_PLUGINS = {"enable": ["budget", "lazy"]}


def public_names():
    """``module:name`` for each name in an ``__all__``."""
    found = pkgutil.walk_packages(fxgraft.__path__, "fxgraft.")
    modules = ["fxgraft", *(info.name for info in found if "__main__" not in info.name)]
    return [
        f"{module}:{name}"
        for module in modules
        for name in getattr(importlib.import_module(module), "__all__", ())
    ]


def parameters(function):
    """Each one's name, kind, and default or None."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)]
        for p in found
        if p.name != "self" and not p.name.startswith("_")
    ]


def _text(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def describe(value):
    # A reproducer saves a function or a class under the name of the module that defines it.
    if inspect.isfunction(value):
        return {"saved_as": f"{value.__module__}:{value.__name__}", "parameters": parameters(value)}
    if not inspect.isclass(value):
        return {}
    own = [base for base in value.__mro__ if base.__module__.startswith("fxgraft")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    members = {name: getattr(value, name, None) for name in sorted(names) if name[0] != "_"}
    return {
        "saved_as": f"{value.__module__}:{value.__name__}",
        # Only the host makes a Context, so its constructor is no promise.
        "parameters": [] if value is fxgraft.Context else parameters(value),
        "bases": [b.__name__ for b in value.__mro__[1:] if issubclass(b, BaseException)],
        "members": {n: parameters(m) if inspect.isfunction(m) else [] for n, m in members.items()},
    }


def hooks():
    specs = {n: f for n, f in vars(hookspecs).items() if hasattr(f, "fxgraft_spec")}
    return {name: list(inspect.signature(spec).parameters) for name, spec in specs.items()}


def options():
    host = Host(_ALL_PLUGINS)
    owners = {"": host.options} | {f"{p.name}.": p.options for p in host.plugins if p.builtin}
    return {
        prefix + field.name: _text(getattr(values, field.name))
        for prefix, values in owners.items()
        for field in (dataclasses.fields(values) if values else ())
    }


def steps():
    """The stages in which each name that ``before`` and ``after`` may use stands."""
    from fxgraft.host.pipeline import Pipeline

    found = {}
    for stage, ordered in Pipeline(Host(_ALL_PASSES | _ALL_PLUGINS)).steps.items():
        for step in ordered:
            found[f"{stage} {step.name}"] = True
    return found


def flags():
    found = {}
    for name, command in COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            found |= {f"{name} {flag}": action.nargs for flag in action.option_strings}
    return found


TABLES = {"options": options, "steps": steps, "flags": flags}

if __name__ == "__main__":
    names = {name: describe(pkgutil.resolve_name(name)) for name in public_names()}
    surface = {"names": names, "hooks": hooks()} | {key: read() for key, read in TABLES.items()}
    sections = (
        f'"{key}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(rows.items()))
        + "\n}"
        for key, rows in surface.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
