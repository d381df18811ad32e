"""Tests one hook at a time, on an isolated host and with no C++ compiler.

Each ``check_`` function raises ``AssertionError`` if the host's first plugin is wrong, and also if
that plugin took no part, so that a test cannot pass by doing nothing.
"""

from fxgraft.testing.calls import Call
from fxgraft.testing.declarations import check_observer, check_options
from fxgraft.testing.host import Host, plugin
from fxgraft.testing.offers import check_offers
from fxgraft.testing.regions import check_regions
from fxgraft.testing.rewrites import check_remat, check_rewrite
from fxgraft.testing.rules import check_chunk_rule, check_scale_rule
from fxgraft.testing.wrappers import check_wrapper, check_wrapper_spec

__all__ = [
    "Call",
    "Host",
    "check_chunk_rule",
    "check_observer",
    "check_offers",
    "check_options",
    "check_regions",
    "check_remat",
    "check_rewrite",
    "check_scale_rule",
    "check_wrapper",
    "check_wrapper_spec",
    "plugin",
]
