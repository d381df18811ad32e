"""Decides whether logits are worth chunking, and how many rows go in a chunk."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from fxgraft.graph import guess_size, is_backward, packet, shape, size_key, value
from fxgraft_chunking.options import Options
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.seeds import depth
from fxgraft_chunking.rules.families import MATMULS, aten
from fxgraft_chunking.runtime.loop import row_step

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


def preferred_rows(region: Region, options: Options) -> Any:
    """The rows in a chunk, where memory allows them. ``fitting`` may take fewer."""
    widths = {node: region.layouts[node].width(shape(node)) for node in region.costly}
    if options.chunk_bytes is not None:
        widest = max((w * value(n).dtype.itemsize for n, w in widths.items()), key=guess_size)
        return options.chunk_bytes // widest
    # Only a matmul's result is stored. Its cast to fp32 is not.
    stored = (w * value(n).dtype.itemsize for n, w in widths.items() if packet(n) in MATMULS)
    row_bytes = max(map(guess_size, stored))
    rows = _default_rows(region.seed, planned_rows(region.rows), row_bytes)
    return aligned_rows(region.seed, _shared_among_buffers(region, rows))


def fewest_rows(seed: Node) -> int:
    """With fewer in a chunk, the matmuls would wait for the weights to load."""
    return _limits(seed)[0] // 2


def aligned_rows(seed: Node, rows: int) -> int:
    return rows if value(seed).device.type == "cpu" else rows - rows % row_step(rows)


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
    fewest = max(depth(region.seed), fewest_rows(region.seed))
    return min(chunk_rows, max(chunk_rows * 2 // max(buffers, 1), fewest))


def _limits(seed: Node) -> tuple[int, int, int, int]:
    return _CPU_CHUNKS if value(seed).device.type == "cpu" else _GPU_CHUNKS
