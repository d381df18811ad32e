"""Decides whether logits are worth chunking, and how many rows go in a chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fxgraft.graph import guess_size, is_backward, numel, packet, shape, size_key, value
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.options import Options
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.schedule import Loop
from fxgraft_chunking.plan.seeds import depth
from fxgraft_chunking.rules.families import MATMULS, aten

MIB = 1 << 20
SMALL_LOGITS = 32 * MIB
# For a default chunk: its fewest and most rows, and its least and most bytes.
_CPU_CHUNKS = (256, 1024, 8 * MIB, 64 * MIB)
_GPU_CHUNKS = (1024, 4096, 64 * MIB, 512 * MIB)
DYNAMIC_ROWS = 4096
"""A graph with a symbolic row count serves later, larger batches too. Plan for this many."""


def planned_rows(rows: Any) -> int:
    return (
        guess_size(rows) if isinstance(size_key(rows), int) else max(guess_size(rows), DYNAMIC_ROWS)
    )


def is_large(matmul: Node, options: Options) -> bool:
    """Whether its result is worth chunking. 16-bit logits count as fp32, to which a loss casts."""
    *rows, width = shape(matmul)
    total = planned_rows(math.prod(rows)) * guess_size(width)
    size = total * max(4, value(matmul).dtype.itemsize)
    return size >= SMALL_LOGITS if options.chunk_bytes is None else size > options.chunk_bytes


@dataclass
class Sizing:
    chunk_rows: Any
    """A symbolic size if the width of a row is one."""
    whole_bytes: int
    """Of the widest value, unchunked."""
    chunk_bytes: int
    saved_bytes: int


def choose_size(region: Region, loops: list[Loop], options: Options) -> Sizing:
    """Raises Declined where the default size would save nothing."""
    row_bytes = max(
        (region.layouts[n].width(shape(n)) * value(n).dtype.itemsize for n in region.costly),
        key=guess_size,
    )
    rows = planned_rows(region.rows)
    if options.chunk_bytes is not None:
        chunk_rows = options.chunk_bytes // row_bytes
    else:
        chunk_rows = _default_rows(region.seed, rows, guess_size(row_bytes))
        chunk_rows = _shared_among_buffers(region, chunk_rows)
    chunk_bytes = max(1, min(guess_size(chunk_rows), guess_size(region.rows))) * guess_size(
        row_bytes
    )

    accumulators = sum(
        numel(node) * (4 - value(node).dtype.itemsize)
        for loop in loops
        for node in loop.results
        if region.members[node].result == "sum" and value(node).dtype.itemsize < 4
    )
    planned = (rows - guess_size(chunk_rows)) * guess_size(row_bytes) - accumulators
    if options.chunk_bytes is None and planned <= 0:
        raise Declined(
            f"with {rows} rows, chunks and their fp32 accumulators would take as much memory as "
            "the logits. Set chunking.chunk_bytes to chunk them anyway",
            region.seed,
        )
    whole_bytes = guess_size(region.rows) * guess_size(row_bytes)
    return Sizing(chunk_rows, whole_bytes, chunk_bytes, whole_bytes - chunk_bytes - accumulators)


def _default_rows(seed: Node, rows: int, row_bytes: int) -> int:
    """Each chunk reads the weights twice and rewrites their gradient, whatever its size.

    So chunks need enough rows for the matmuls to hide that, and more for wider models. Beyond
    that, larger chunks only cost memory.
    """
    fewest, most, least_bytes, most_bytes = _limits(seed)
    needed = min(max(depth(seed) // 4, fewest), most)
    useful = min(depth(seed), most, most_bytes // row_bytes)
    preferred = max(needed, useful, least_bytes // row_bytes)
    return min(preferred, max(fewest // 2, rows // 4))


def _shared_among_buffers(region: Region, chunk_rows: int) -> int:
    """A plain loss holds two wide buffers at most. One with more gets fewer rows, if it can.

    Each matmul fills a buffer, and Inductor may store each exponential.
    """
    wide = (n for n in region.costly if not is_backward(n))
    buffers = sum(packet(node) in (*MATMULS, aten.exp) for node in wide)
    fewest = max(depth(region.seed), _limits(region.seed)[0] // 2)
    return min(chunk_rows, max(chunk_rows * 2 // max(buffers, 1), fewest))


def _limits(seed: Node) -> tuple[int, int, int, int]:
    return _CPU_CHUNKS if value(seed).device.type == "cpu" else _GPU_CHUNKS
