"""fxgraft: a plugin framework for ``torch.compile``.

Importing this package discovers nothing, patches nothing and does not load Inductor.
"""

from fxgraft.answers import Answer, Pass, Refuse, Scale, Split
from fxgraft.errors import CompileError, FxgraftError, OptionError, PluginError, PluginWarning
from fxgraft.hookspecs import hookimpl
from fxgraft.host.context import Context
from fxgraft.host.values import Bytes
from fxgraft.report import Remark, Report, record

__all__ = [
    "Answer",
    "Bytes",
    "CompileError",
    "Context",
    "FxgraftError",
    "OptionError",
    "Pass",
    "PluginError",
    "PluginWarning",
    "Refuse",
    "Remark",
    "Report",
    "Scale",
    "Split",
    "hookimpl",
    "record",
]
