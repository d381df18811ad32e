"""Compiles a loop's kernel on first use, once for each set of sizes other than the rows."""

from __future__ import annotations

import functools
import hashlib
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

import fxgraft
from fxgraft.inductor.kernels import RowKernel
from fxgraft_chunking.runtime.program import loads
from fxgraft_chunking.runtime.stages import Stages

MAX_VARIANTS = 8
"""A contrastive loss has a new width with each batch size. Stop compiling after this many."""
_MOST_UNFUSED, _MOST_PROGRAMS = 8, 256


class Variant:
    def __init__(
        self, stages: Stages, key: str, settings: Mapping[str, Any], compiled: bool
    ) -> None:
        self.stages = stages
        # Inductor's C++ backend fails on some kernels that write to their inputs. The second
        # choice leaves the writes out, at the price of one more chunk-sized buffer.
        choices = [
            (RowKernel.cached(stages.kernel, f"kernel {key}", settings), True),
            (RowKernel.cached(stages.compute, f"compute {key}", settings), False),
        ]
        self._choices = choices if compiled else []

    def run_kernel(self, blocks: Sequence[Tensor], fixed: Sequence[Tensor]) -> Sequence[Tensor]:
        while choices := self._choices:
            kernel, writes = choices[0]
            try:
                run = kernel.prepare(blocks, fixed)
            except Exception as error:
                self._choices = choices[1:]
                _report_failure(error, is_last=len(choices) == 1)
                continue
            values = run(*blocks, *fixed)
            return values if writes else self.stages.store(values, *blocks, *fixed)
        return self.stages.kernel(*blocks, *fixed)


def variant_for(text: str, inputs: Mapping[int, Tensor], sizes: Sequence[int]) -> Variant:
    program = loads(text)
    layouts = [
        (
            t.shape[1:] if program.steps[i].op == "block" else (t.shape, t.stride()),
            t.dtype,
            t.device,
        )
        for i, t in inputs.items()
    ]
    return _variants_of(text).get((*layouts, *sizes), inputs, sizes)


class _Variants:
    """One program's. Those with a kernel stay. Of the others, which cost little, the latest do."""

    def __init__(self, text: str) -> None:
        self._text, self._lock = text, threading.Lock()
        self._compiled: dict[Hashable, Variant] = {}
        self._unfused: dict[Hashable, Variant] = {}

    def get(self, key: Hashable, inputs: Mapping[int, Tensor], sizes: Sequence[int]) -> Variant:
        with self._lock:
            if known := self._compiled.get(key) or self._unfused.get(key):
                return known
            is_compiled = len(self._compiled) < MAX_VARIANTS
            if not is_compiled:
                self._make_room()
            program, cache_key = loads(self._text), f"{source_hash()} {self._text} {key}"
            stages = Stages(program, inputs, sizes)
            variant = Variant(stages, cache_key, program.settings, is_compiled)
            (self._compiled if is_compiled else self._unfused)[key] = variant
            return variant

    def _make_room(self) -> None:
        if not self._unfused:
            _report(
                "declined",
                f"a chunked loss has compiled its kernel for {MAX_VARIANTS} sets of sizes other "
                "than the rows, and runs unfused for any more. Pad those sizes to fewer values",
            )
        elif len(self._unfused) == _MOST_UNFUSED:
            del self._unfused[next(iter(self._unfused))]


_variants_of = functools.lru_cache(maxsize=_MOST_PROGRAMS)(_Variants)


@functools.cache
def source_hash() -> str:
    """This package turns a program into a kernel, so a change to it must miss the cache."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _report_failure(error: Exception, is_last: bool) -> None:
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    if is_last:
        message = "runs a chunked loss unfused: it failed to compile"
        _report("failed", f"{message}: {cause}")
        warnings.warn(f"fxgraft {message}: {error}", RuntimeWarning, stacklevel=1)
    else:
        _report(
            "declined",
            f"a chunked loss takes one more chunk of memory: its in-place kernel failed to "
            f"compile: {cause}",
        )


def _report(status: Literal["declined", "failed"], message: str) -> None:
    fxgraft.Remark("chunking", status, message, stage="run").publish()
