"""``fxgraft plugins``: list the plugins, with their origins, hooks, order and options."""

from __future__ import annotations

import argparse
import dataclasses
import warnings
from typing import Any

from rich.console import Console
from rich.text import Text

from fxgraft.backend.assembly import StandardHost
from fxgraft.errors import PluginWarning
from fxgraft.host.options import ENVIRONMENT_VARIABLE
from fxgraft.host.pipeline import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Shows what a compile would use, so {ENVIRONMENT_VARIABLE} takes effect."


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # failures are listed below
        host = StandardHost()
    console = Console(highlight=False, markup=False, soft_wrap=True)

    console.print("Plugins, in the order in which their hooks are asked", style="bold")
    for place, plugin in enumerate(host.plugins, start=1):
        kind = "built-in" if plugin.builtin else "third party"
        title = Text(plugin.name, style="bold cyan")
        console.print(Text.assemble(f"\n{place}. ", title, f"  {plugin.origin}, {kind}"))
        console.print(f"   hooks: {', '.join(sorted(plugin.hooks))}")
        _print_options(console, plugin.options, f"{plugin.name}.")

    failures = {r.plugin: r.message for r in host.journal.remarks if r.status == "failed"}
    for plugin in host.known:
        if plugin not in host.plugins:
            is_optional = plugin.optional and plugin.name not in host.options.disable
            off = f"optional: turn it on with enable={plugin.name}" if is_optional else "disabled"
            state = f"failed: {failures[plugin.name]}" if plugin.enabled else off
            console.print(f"\n-  {plugin.name}  {plugin.origin}, {state}", style="yellow")

    console.print("\nPasses, in the order in which they run\n", style="bold")
    for stage, steps in Pipeline(host).steps.items():
        names = [s.name if s.group == s.name else f"{s.name} ({s.group})" for s in steps]
        console.print(f"   {stage}: {', '.join(names) or 'none'}")

    console.print("\nOptions of the host\n", style="bold")
    _print_options(console, host.options, "")
    return 0


def _print_options(console: Console, options: Any, prefix: str) -> None:
    for field in dataclasses.fields(options) if options is not None else ():
        setting = f"   {prefix}{field.name} = {getattr(options, field.name)!r}"
        console.print(Text.assemble(setting, (f"  {field.metadata.get('help', '')}", "dim")))
