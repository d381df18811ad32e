"""fxgraft: a plugin framework for ``torch.compile``.

Importing this package discovers nothing, patches nothing and does not load Inductor.
"""

from fxgraft.answers import Budget, Offer, Outputs, Pass, Refuse, Scale, Split
from fxgraft.anywhere import inductor_config, transform
from fxgraft.context import Answer, Context
from fxgraft.errors import CompileError, FxgraftError, OptionError, PluginError, PluginWarning
from fxgraft.hookspecs import hookimpl, hookspec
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
from fxgraft.values import Bytes

__all__ = [
    "Answer",
    "Arg",
    "Budget",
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
    "Offer",
    "OptionError",
    "Outputs",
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
    "hookspec",
    "inductor_config",
    "record",
    "transform",
]
