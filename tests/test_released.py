"""A program written against a release keeps working. tests/cases/releases/ has each one's surface.

``python tests/support/surface.py`` writes such a file. Never edit one that is there.
"""

import json
import pkgutil
from pathlib import Path

import pytest

from fxgraft.reproducers.imports import Importer
from support import surface

RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in (Path(__file__).parent / "cases" / "releases").glob("*.json")
}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def accepts_every_old_call(new, old):
    def positional(parameters):
        return [p for p in parameters if p[1].startswith("POSITIONAL")]

    added = [p for p in new if p not in old]
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and all(parameter in new for parameter in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@each_release
def test_each_name_is_still_public_and_takes_what_it_took(release):
    assert set(release["names"]) <= set(surface.public_names())
    for name, old in release["names"].items():
        new = surface.describe(pkgutil.resolve_name(name))
        assert accepts_every_old_call(new.get("parameters", []), old.get("parameters", [])), name
        assert set(old.get("bases", ())) <= set(new.get("bases", ())), name
        for member, parameters in old.get("members", {}).items():
            assert accepts_every_old_call(new["members"][member], parameters), (name, member)


@each_release
def test_a_reproducer_finds_each_name_where_it_saved_it(release):
    find = Importer({"files": {}, "path": [], "script_line": 0})
    for name, old in release["names"].items():
        assert find(old.get("saved_as", name)) is pkgutil.resolve_name(name), name


@each_release
def test_each_hook_still_offers_its_arguments(release):
    hooks = surface.hooks()
    assert all(set(old) <= set(hooks[hook]) for hook, old in release["hooks"].items())


@each_release
@pytest.mark.parametrize("table", surface.TABLES)
def test_options_steps_ops_and_flags_are_as_they_were(release, table):
    now = surface.TABLES[table]()
    assert {key: now.get(key, "missing") for key in release[table]} == release[table]


def test_the_names_in_fxgraft_inductor_are_closed_to_additions():
    def of_inductor(names):
        return {name for name in names if name.startswith("fxgraft.inductor.")}

    assert of_inductor(surface.public_names()) == of_inductor(RELEASES["0.1.0"]["names"])
