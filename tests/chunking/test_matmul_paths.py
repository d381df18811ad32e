"""Every matmul path of a CPU gives the same product, and timing them disturbs nothing."""

import pytest
import torch
import torch.nn.functional as F

from fxgraft.inductor import onednn, timing
from fxgraft.measure import peak_memory
from fxgraft_chunking.runtime import matmuls
from support.losses import assert_same, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("sizes", [(1100, 9, 7), (9, 1100, 7), (9, 7, 2100)], ids=str)
@pytest.mark.parametrize(
    ("operands", "result"), [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32)]
)
def test_each_path_rounds_once(monkeypatch, operands, result, sizes):
    monkeypatch.setattr(onednn, "is_native", lambda dtype: True)
    rows, depth, columns = sizes
    left, right = torch.randn(depth, rows).to(operands).T, torch.randn(depth, columns).to(operands)
    old = torch.randn(rows, columns).to(result)
    for name, path in matmuls._cpu_paths(result, operands, exact=True).items():
        for add in (False, True):
            out = torch.full((rows, columns + 3), torch.nan, dtype=result)[:, :columns]
            path(out.copy_(old) if add else out, left, right, add)
            truth = left.double() @ right.double() + add * old.double()
            bound = 1.1 * relative_error(truth.to(result), truth) + 1e-5
            assert relative_error(out, truth) <= bound, name


def head(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight, bias).float(), labels)


def steps(dtype=FP32, rows=512, width=256, vocabulary=8192):
    """A chunked step and an eager one, with matmuls that are large enough to be timed."""
    shapes = [(rows, width), (vocabulary, width), (vocabulary,)]
    leaves = [(torch.randn(shape) / 4).to(dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(vocabulary, (rows,))
    options = {"chunking.chunk_bytes": rows // 2 * vocabulary * 4, "on_error": "raise"}
    chunked = torch.compile(head, backend="fxgraft", options=options)
    return [lambda f=f: torch.autograd.grad(f(*leaves, labels), leaves) for f in (chunked, head)]


@pytest.mark.parametrize(
    ("path", "dtype"), [("torch", FP32), ("onednn", FP32), ("fp32", BF16), ("onednn", BF16)]
)
def test_a_loss_has_eagers_gradients_whichever_path_wins(no_codegen, monkeypatch, path, dtype):
    kinds = []

    def rigged(kind, ways):
        kinds.append(kind)
        for way in ways.values():
            way()
        return path if path in ways else next(iter(ways))

    monkeypatch.setattr(matmuls, "fastest", rigged)
    chunked, eager = steps(dtype, rows=256, width=128, vocabulary=2048)
    assert_same(chunked(), eager(), 1e-5 if dtype == FP32 else 1e-2)
    assert len(kinds) == len(set(kinds)) == 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="a single path is not timed")
def test_the_step_that_times_the_paths_is_like_any_other(monkeypatch, tmp_path):
    chunked, _ = steps()
    chunked()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "_winners", {})
    state, results = torch.get_rng_state(), []
    peaks = [peak_memory(lambda: results.append(chunked())) for _ in range(2)]
    assert len(timing._winners) == 3
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, *results))
    monkeypatch.setattr(matmuls, "fastest", lambda kind, ways: "onednn")
    assert peaks[0] <= max(peaks[1], peak_memory(chunked))  # only a path's own temporaries
