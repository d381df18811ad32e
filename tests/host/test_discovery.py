import itertools
import sys
import types

import pytest

import fxgraft
from fxgraft import OptionError, Pass, PluginError
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.cli.main import main
from fxgraft.host.pipeline import Pipeline
from fxgraft.testing import plugin

QUIET = """
    import fxgraft

    @fxgraft.hookimpl
    def graph_passes():
        return []
"""

WITH_AN_OPTION = """
    import dataclasses, fxgraft

    @dataclasses.dataclass(frozen=True)
    class Options:
        level: int = 1

    @fxgraft.hookimpl
    def plugin_options():
        return Options
"""


def names(host):
    return [found.name for found in host.plugins]


def idle(name, **constraints):
    return Pass(name, lambda gm, ctx: False, "joint", **constraints)


def joint_order(*plugins):
    host = Host({"only": ["chunking"], "plugins": plugins})
    return [step.name for step in Pipeline(host).steps["joint"]]


def test_built_ins_and_third_parties_are_found_by_entry_point(site):
    site.install("zebra", QUIET)
    found = {p.name: p for p in Host().plugins}
    assert found["chunking"].builtin and not found["zebra"].builtin
    assert found["zebra"].origin == "zebra 1.0"
    assert next(iter(found)) == "zebra"


@pytest.mark.parametrize("options", [{"disable": ["bomb"]}, {"only": "chunking"}])
def test_a_plugin_that_is_left_out_is_never_imported(site, options):
    site.install("bomb", "raise SystemExit('imported')")
    host = Host(options | {"bomb.fuse": 3})
    assert "bomb" not in names(host) and "chunking" in names(host)
    assert not host.journal.remarks and "plugin_bomb" not in sys.modules


def test_an_extra_plugin_lasts_for_one_compile():
    assert "extra" in names(Host({"plugins": [plugin("extra", idle("a"))]}))
    assert "extra" not in names(Host())


def test_an_extra_plugin_may_be_named_in_the_environment(site, monkeypatch):
    (site.folder / "loose.py").write_text(QUIET.replace("\n    ", "\n"))
    monkeypatch.setenv("FXGRAFT_OPTIONS", "plugins=loose only=chunking")
    assert names(Host()) == ["loose", "chunking"]


def test_passing_a_plugin_that_is_installed_already_changes_nothing(site):
    site.install("zebra", QUIET)
    import plugin_zebra

    assert names(Host({"plugins": [plugin_zebra]})) == names(Host())
    assert names(Host({"plugins": [plugin_zebra], "only": []})) == ["plugin_zebra"]


@pytest.mark.parametrize("option", ["disable", "enable", "only"])
def test_an_unknown_plugin_name_is_an_error_with_the_nearest(option):
    with pytest.raises(OptionError, match=r"'chunkng'.*Did you mean 'chunking'"):
        Host({option: ["chunkng"]})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit"),
        ("x = 1", "implements no hook"),
        (
            QUIET.replace("graph_passes", "graph_pases"),
            "'graph_pases'. Did you mean 'graph_passes'",
        ),
        (QUIET.replace("passes()", "passes(gm)"), "gm"),
        (QUIET.replace("[]", "[print]"), "not a fxgraft.Pass"),
        (QUIET.replace("[]", "[fxgraft.Pass('a', print, 'postgrad')]"), "Did you mean 'post_grad'"),
        (QUIET.replace("graph_passes", "plugin_options"), "frozen dataclass"),
        (QUIET.replace("hookimpl", "hookimpl(tryfirst=True)"), "fxgraft_before"),
    ],
)
def test_a_plugin_that_cannot_load_is_reported_and_the_others_go_on(site, source, cause):
    site.install("broken", source)
    with pytest.warns(fxgraft.PluginWarning, match="broken") as warned:
        host = Host()
    [remark] = host.journal.remarks
    assert (remark.plugin, remark.status, len(warned)) == ("broken", "failed", 1)
    assert cause in remark.message
    assert "chunking" in names(host) and "broken" not in names(host)
    with pytest.raises(PluginError, match="broken"):
        Host({"on_error": "raise"})


def test_a_misspelt_hook_in_an_extra_plugin_is_an_error():
    with pytest.raises(PluginError, match=r"'typo'.*'propogate_scale'.*'propagate_scale'"):
        Host({"plugins": [plugin("typo", propogate_scale=lambda node: None)]})


def test_a_hook_from_a_later_release_may_be_marked_optional():
    future = fxgraft.hookimpl(optionalhook=True)(lambda: None)
    extra = types.SimpleNamespace(**vars(plugin("modern", idle("a"))), not_yet_a_hook=future)
    assert "modern" in names(Host({"plugins": [extra]}))


def test_a_duplicate_plugin_name_names_both_distributions(site):
    site.install("twin", QUIET, distribution="first")
    site.install("twin", QUIET, distribution="second")
    with pytest.raises(PluginError, match=r"'twin'.*first 1\.0.*second 1\.0"):
        Host()


def test_pass_order_is_constraints_then_third_party_then_name_whatever_the_given_order():
    plugins = [
        plugin("p", idle("m"), idle("a", after=("chunking",))),
        plugin("q", idle("z", before="m")),
        plugin("r", idle("b", after=("not_installed", "q"))),
    ]
    for shuffled in itertools.permutations(plugins):
        assert joint_order(*shuffled) == ["z", "b", "m", "chunking", "a"]


def test_plugins_are_ordered_by_the_same_constraints():
    late = plugin("a", idle("a"), fxgraft_after=["chunking"])
    early = plugin("z", idle("z"), fxgraft_before="m")
    host = Host({"only": ["chunking"], "plugins": [late, plugin("m", idle("m")), early]})
    assert names(host) == ["z", "m", "chunking", "a"]


def test_a_cycle_or_a_duplicate_pass_names_the_distributions(site):
    for name, other in ("ab", "ba"):
        site.install(
            name, QUIET.replace("[]", f"[fxgraft.Pass('{name}', print, after=['{other}'])]")
        )
    with pytest.raises(PluginError, match=r"cycle(?=.*from a 1\.0)(?=.*from b 1\.0)"):
        Pipeline(Host())
    with pytest.raises(PluginError, match=r"'same' is used twice.*'p'.*'q'"):
        joint_order(plugin("p", idle("same")), plugin("q", idle("same")))


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ({}, False),
        ({"enable": ["extra"]}, True),
        ({"only": ["extra"]}, True),
        ({"only": ["chunking"], "enable": "extra"}, True),
        ({"extra.level": 2}, True),
        ({"extra.level": 2, "only": ["chunking"]}, True),
        ({"enable": ["extra"], "disable": ["extra"]}, False),
    ],
)
def test_an_optional_plugin_is_imported_only_when_it_is_asked_for(site, options, is_on):
    site.install("extra", WITH_AN_OPTION, group="fxgraft.optional")
    host = Host(options)
    assert ("extra" in names(host), "plugin_extra" in sys.modules) == (is_on, is_on)
    assert ("extra" in host.compile_options()["enable"]) == is_on


def test_an_optional_plugin_is_listed_with_no_import_and_enabled_by_the_environment(
    site, capsys, monkeypatch
):
    site.install("extra", WITH_AN_OPTION, group="fxgraft.optional")
    assert main(["plugins"]) == 0 and "plugin_extra" not in sys.modules
    assert "extra 1.0, optional: turn it on with enable=extra" in capsys.readouterr().out
    monkeypatch.setenv("FXGRAFT_OPTIONS", "enable=extra")
    assert "extra" in names(Host())
