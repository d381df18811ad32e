"""Patterns, subclass wrappers and overlap on any device, and the gpu tests on a simulated GPU.

``--device cuda`` makes CUDA the default device of the tests marked gpu. ``--device simulated`` is
for a process that ``simulated_gpu.call`` has started.
"""

import pytest
import torch

from cases.device_checks import CHECKS, overlap
from support import simulated_gpu
from support.pages import CHECKOUT

TESTS = CHECKOUT / "tests"
WITH_GPU_TESTS = sorted(
    str(file.relative_to(TESTS))
    for file in TESTS.rglob("test_*.py")
    if "mark.gpu" in file.read_text()
)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_built_in_applies_and_gives_eagers_values(name):
    assert name in CHECKS[name]()


def test_they_do_so_with_triton_kernels_too():
    pytest.importorskip("triton")
    applied = simulated_gpu.call("cases.device_checks:check_all", interpret=True)
    assert all(name in applied[name] for name in CHECKS), applied


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_overlap_schedules_the_collectives_of_one_nccl_rank(tmp_path):
    with torch.device("cuda"):
        assert "overlap" in overlap("nccl", 1, torch.distributed.FileStore(str(tmp_path / "s"), 1))


@pytest.mark.thorough
@pytest.mark.timeout(0)  # each test inside has its own
@pytest.mark.parametrize("file", WITH_GPU_TESTS)
def test_what_make_gpu_runs_passes_on_the_simulated_gpu(file):
    pytest.importorskip("triton")
    function = "cases.on_simulated_gpu:gpu_tests"
    code, output = simulated_gpu.call(function, str(TESTS / file), interpret=True)
    assert code == 0, output
