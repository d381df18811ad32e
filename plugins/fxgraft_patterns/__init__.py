"""Chunked losses."""

import fxgraft


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return []
