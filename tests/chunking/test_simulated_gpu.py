"""The CUDA code path, on a simulated device: Triton kernels, alignment, and real sizes."""

import pytest

from fxgraft.measure import MIB
from support import simulated_gpu
from support.pages import CHECKOUT

pytest.importorskip("triton")


def on_device(function, *arguments, **how):
    return simulated_gpu.call(f"cases.on_simulated_gpu:{function}", *arguments, **how)


@pytest.mark.parametrize(
    "names",
    [
        ["ignore_index", "view_3d_upcast", "logits_returned"],
        pytest.param(
            ["bias", "shifted_logits", "dpo", "kl_distillation", "label_smoothing", "soft_cap"],
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["usual", "more"],
)
def test_triton_kernels_give_eagers_values_and_copy_no_block_to_align_it(names):
    for name, facts in on_device("against_eager", names, interpret=True).items():
        assert facts["strategies"] == ["recompute" if name == "dpo" else "deferred scale"]
        assert facts["error"] <= (1e-2 if "upcast" in name else 2e-5), name
        assert facts["kernels"] and not facts["realigned"], name


def test_an_odd_vocabulary_is_padded_and_its_kernels_build_with_the_users_options():
    facts = on_device("odd_head")
    assert (facts["addresses"], facts["strides"], facts["realigned"]) == ([0], [0], [])
    assert all(facts["built"]) and facts["max_tiles"] == 1
    assert facts["kernel_is_padded"]


def test_a_generated_kernel_never_sees_zeros_that_have_no_storage():
    assert on_device("stray_reader_of_spared_zeros", interpret=True) == [[1], [4]]


def test_the_head_of_an_8b_model_saves_what_it_claims(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    found = simulated_gpu.call("heads:simulated_peaks", ["8b-4096", "8b", "8b-logits"])
    for head in found.values():
        (theirs, _), (ours, claimed) = head["Inductor"], head["fxgraft"]
        assert ours <= theirs and claimed == pytest.approx(theirs - ours, abs=0.1 * theirs)
    assert found["8b"]["fxgraft"][0] <= 2500 * MIB
    assert found["8b-logits"]["fxgraft, lazy"][0] <= 2500 * MIB


def test_a_budget_tiles_the_vocabulary_of_that_head(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    found = simulated_gpu.call("heads:simulated_peaks", ["8b-budget"])
    assert found["8b-budget"]["fxgraft"][0] <= 1500 * MIB
