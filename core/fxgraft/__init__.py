"""fxgraft: a plugin framework for ``torch.compile``.

Importing this package discovers nothing, patches nothing and does not load Inductor.
"""

from fxgraft.answers import Answer, Pass, Refuse, Scale, Split
from fxgraft.errors import CompileError, FxgraftError, OptionError, PluginError, PluginWarning
from fxgraft.hookspecs import hookimpl
from fxgraft.host.context import Context
from fxgraft.host.values import Bytes
from fxgraft.patterns import (
    Arg,
    CallFunction,
    KeywordArg,
    ListOf,
    Lowering,
    Match,
    Miss,
    PatternSet,
    Replacement,
)
from fxgraft.report import Remark, Report, record

__all__ = [
    "Answer",
    "Arg",
    "Bytes",
    "CallFunction",
    "CompileError",
    "Context",
    "FxgraftError",
    "KeywordArg",
    "ListOf",
    "Lowering",
    "Match",
    "Miss",
    "OptionError",
    "Pass",
    "PatternSet",
    "PluginError",
    "PluginWarning",
    "Refuse",
    "Remark",
    "Replacement",
    "Report",
    "Scale",
    "Split",
    "hookimpl",
    "record",
]
