"""Checks the hooks that change no graph: a plugin's options, and its observer of remarks."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import typing
from typing import Any

from fxgraft.errors import PluginError
from fxgraft.report import Remark, Status
from fxgraft.testing.host import Host
from fxgraft.values import convert


def check_options(host: Host) -> Any:
    """Check ``plugin_options``, and return the options as the plugin would get them.

    Each needs help text, and a default that is of its type and cannot be changed in place.
    """
    __tracebackhide__ = True
    subject = host._subject
    options = next((p.options for p in host._start().plugins if p.name == subject), None)
    if options is None:
        raise AssertionError(f"{subject} has no options, so there is nothing to check.")
    defaults, kinds = type(options)(), typing.get_type_hints(type(options))
    for field in (field for field in dataclasses.fields(options) if field.init):
        name, default = f"{subject}.{field.name}", getattr(defaults, field.name)
        if not field.metadata.get("help"):
            raise AssertionError(f"{name} has no help. Give its field metadata={{'help': ...}}.")
        try:
            converted = convert(default, kinds[field.name])
        except ValueError as error:
            raise AssertionError(f"{name} would refuse its default {default!r}: {error}") from None
        if converted != default:
            raise AssertionError(
                f"{name} defaults to {default!r}, but to pass that would give {converted!r}"
            )
        if isinstance(default, list | set | dict):
            raise AssertionError(
                f"{name} is a {type(default).__name__}, which a pass could change behind the back "
                "of the cache key. Use a tuple or a frozenset."
            )
    return options


def check_observer(host: Host) -> None:
    """Check that ``observe_remark`` takes remarks of every outcome and origin, and changes none."""
    __tracebackhide__ = True
    subject = host._subject
    observers = host._start([]).implementers("observe_remark")
    if subject not in {plugin.name for plugin in observers}:
        raise AssertionError(f"{subject} has no observe_remark, so there is nothing to check.")
    real = host._start(on_error="raise")
    sites = [("", "load", "", {}), ("model.py:7", "post_grad", "backward", {"rows": [1, 2]})]
    for status, cached, site in itertools.product(typing.get_args(Status), (False, True), sites):
        source, stage, phase, data = copy.deepcopy(site)
        remark = Remark("other", status, "a message", source, cached, stage, phase, data)
        try:
            real.journal.add(remark, warn=False)
        except PluginError as error:
            raise AssertionError(
                f"{subject} cannot take {remark!r}: {error.__cause__!r}"
            ) from error
        if remark.data != site[3]:
            raise AssertionError(f"{subject} changes a remark's data, which the report shares.")
