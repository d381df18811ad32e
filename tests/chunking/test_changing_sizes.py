"""What a chunked loss keeps for the sizes that it has met is bounded."""

import gc

import torch
from torch._subclasses import FakeTensorMode

from fxgraft.inductor import kernels
from fxgraft_chunking.runtime.variants import Variant
from support.losses import DIM, OPTIONS, assert_same


def contrastive(queries, keys):
    return (queries @ keys.T).logsumexp(1).mean()


def test_a_new_width_at_each_step_keeps_nothing_more(no_codegen):
    call = torch.compile(contrastive, backend="fxgraft", options=OPTIONS, dynamic=True)
    kept = []
    for batches in (range(64, 84), range(84, 104)):
        for batch in batches:
            inputs = torch.randn(batch, DIM), torch.randn(batch, DIM)
            assert_same(call(*inputs), contrastive(*inputs))
        gc.collect()
        variants = sum(type(item) is Variant for item in gc.get_objects())
        kept.append((variants, len(FakeTensorMode.cache)))
    assert kept[0] == kept[1] and kept[0][0]


def test_a_row_kernel_remembers_a_bounded_number_of_row_counts():
    kernel = kernels.RowKernel(lambda block: [block * 2])
    for rows in range(2, 200):
        [result] = kernel.prepare([block := torch.randn(rows, 4)], ())(block)
        assert torch.equal(result, block * 2)
    assert len(kernel._by_rows) <= kernels._MOST_ROW_COUNTS and len(kernel._variants) == 1


def test_a_row_kernel_that_fixes_its_row_count_stops_compiling(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_VARIANTS", 1)
    kernel = kernels.RowKernel(lambda block: [block * int(block.shape[0])])
    for rows in range(2, 6):
        [result] = kernel.prepare([block := torch.randn(rows, 4)], ())(block)
        assert torch.equal(result, block * rows)
    assert len(kernel._variants) == 1
