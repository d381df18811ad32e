"""A kernel with a key is found in Inductor's cache, with no tracing."""

import uuid
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch._inductor.codecache import FxGraphCache

from fxgraft.inductor.kernels import RowKernel

pytestmark = [pytest.mark.seam, pytest.mark.usefixtures("graph_caches")]


@pytest.fixture
def is_traced():
    """Runs a new kernel under one key, as a new process would, and checks its values."""
    own_key = uuid.uuid4().hex

    def run(*row_counts, width=3, key=""):
        traces = []

        def fn(block, weights):
            traces.append(block)
            block.mul_(weights)
            return [block.sum(0) + (100 if block.shape[0] > 8 else 0)]

        kernel = RowKernel.cached(fn, own_key + key)
        for rows in row_counts:
            block, weights = torch.ones(rows, width), torch.full((width,), 2.0)
            [total] = kernel.prepare([block], [weights])(block, weights)
            assert block.eq(2).all() and total.eq(2 * rows + 100 * (rows > 8)).all()
        return bool(traces)

    return run


def test_a_cached_kernel_serves_the_row_counts_that_its_guards_admit(is_traced):
    assert is_traced(4)
    assert not is_traced(6, 4, 8)
    assert is_traced(5, 9) and is_traced(5, 1)
    assert not is_traced(12, 3, 1)


def test_another_key_layout_or_config_misses(is_traced):
    assert is_traced(4) and is_traced(4, key="other") and is_traced(4, width=5)
    with config.patch(epilogue_fusion=not config.epilogue_fusion):
        assert is_traced(4)


@pytest.mark.parametrize("off", [{"fx_graph_cache": False}, {"force_disable_caches": True}])
def test_disabled_caches_are_neither_written_nor_read(is_traced, off):
    with config.patch(off):
        assert is_traced(4) and is_traced(4)


def test_a_damaged_or_missing_entry_is_compiled_again(is_traced, monkeypatch):
    keys, save = [], FxGraphCache._save_graph
    monkeypatch.setattr(FxGraphCache, "_save_graph", lambda k, *a: (keys.append(k), save(k, *a)))
    assert is_traced(4)
    for harm in (lambda file: file.write_bytes(b"damaged"), Path.unlink):
        for file in Path(FxGraphCache._get_tmp_dir_for_key(keys[-1])).iterdir():
            harm(file)
        assert is_traced(4) and not is_traced(4)
