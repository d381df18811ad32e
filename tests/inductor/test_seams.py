"""A torch that lacks a seam: that part turns off with one warning, and the rest works."""

import importlib
import pkgutil
import sys
import warnings

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft
from fxgraft import Pass, testing
from fxgraft.answers import STAGES
from fxgraft.backend import seams

X = torch.linspace(0, 1, 8)


@pytest.fixture(autouse=True)
def _not_yet_warned(monkeypatch):
    seams.probe()
    monkeypatch.setattr(seams, "_warned", set())


def model(x):
    y = (x * 2).sin()
    torch._dynamo.graph_break()
    return (y * 2).sin()


def compile_twice(x=X):
    """Returns the stages that ran, the one warning, and the remarks."""
    stages = set()
    spy = testing.plugin(
        "spy", *(Pass(s, lambda gm, ctx: stages.add(ctx.stage), s) for s in STAGES)
    )
    with warnings.catch_warnings(record=True) as caught, fxgraft.record() as report:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.compiler.reset()
            result = torch.compile(model, backend="fxgraft", options={"plugins": [spy]})(x)
            torch.testing.assert_close(result, model(x))
    [warning] = [str(w.message) for w in caught if w.category is fxgraft.PluginWarning]
    assert torch.__version__ in warning and "tested on" in warning
    return stages, warning, report.remarks


def hide(monkeypatch, name):
    """Hide a name from the probes alone, since this torch still uses it."""
    resolve = pkgutil.resolve_name

    def without(wanted):
        if wanted.endswith(name):
            raise AttributeError(name)
        return resolve(wanted)

    monkeypatch.setattr(pkgutil, "resolve_name", without)


def unload(monkeypatch, module):
    monkeypatch.delitem(sys.modules, f"fxgraft.backend.{module}")


@pytest.mark.seam
def test_a_tested_torch_has_every_seam_that_is_expected_of_it():
    assert seams.unexpected(seams.probe()) == []


@pytest.mark.parametrize("stage", seams.STAGE_SETTINGS)
def test_a_stage_with_no_setting_is_left_out(monkeypatch, stage):
    hide(monkeypatch, seams.STAGE_SETTINGS[stage])
    stages, warning, remarks = compile_twice()
    assert stages == set(STAGES) - {stage}
    assert f"the {stage} stage" in warning and seams.STAGE_SETTINGS[stage] in warning
    assert (remarks[0].plugin, remarks[0].status) == ("fxgraft", "declined")


def test_a_moved_name_turns_off_only_the_stage_that_imports_it(monkeypatch):
    unload(monkeypatch, "retrace")
    monkeypatch.setitem(sys.modules, "fxgraft.backend.expansion", None)
    stages, warning, _ = compile_twice()
    assert stages == set(STAGES) - {"pre_grad"} and "the pre_grad stage" in warning


def test_with_no_wrapper_seam_torch_unwraps_subclasses_itself(monkeypatch):
    hide(monkeypatch, "AOTDispatchSubclassWrapper.post_compile")
    stages, warning, remarks = compile_twice(TwoTensor(X, X + 1))
    assert stages == set(STAGES) and "codegen_wrapper" in warning
    assert "subclass" not in {remark.plugin for remark in remarks}


def test_with_no_switch_for_torchs_remat_ours_is_not_asked(monkeypatch):
    hide(monkeypatch, seams.REMAT_SETTING)
    host = testing.Host(testing.plugin("asked", rematerialize=lambda gm: gm))
    host.compile(torch.sin)(X)
    assert not [call for call in host.calls if call.hook == "rematerialize"]
    assert "the rematerialize hook" in host.remarks[0].message


def test_with_no_lowering_seam_a_lowering_declines(monkeypatch):
    gone = seams.Seam("lowerings", (seams._lowering_mentions("no_such_mark"),))
    monkeypatch.setitem(seams._SEAMS, "lowering", gone)
    host, a = testing.Host("patterns"), torch.randn(4, 4)
    torch.testing.assert_close(host.compile(lambda a, b: a @ a + b @ b)(a, a.T), a @ a + a.T @ a.T)
    assert any("mm_plus_mm" in r.message and r.status == "declined" for r in host.remarks)


def test_with_no_way_in_plain_inductor_compiles(monkeypatch):
    for module in ("captured", "compiling", "adapter"):
        unload(monkeypatch, module)
    monkeypatch.delattr(
        importlib.import_module("torch._inductor.custom_graph_pass"), "CustomGraphPass"
    )
    stages, warning, _ = compile_twice()
    assert not stages and "plain Inductor" in warning and "CustomGraphPass" in warning
