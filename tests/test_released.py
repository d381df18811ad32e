"""A program that follows a release's docs keeps working, or CHANGELOG.md gives its upgrade step.

tests/cases/releases/ has the surface of the last release. ``python tests/support/surface.py``
writes such a file.
"""

import importlib.metadata
import json
import pkgutil
import re
from pathlib import Path

import pytest

from fxgraft.reproducers.imports import Importer
from support import surface

CASES = Path(__file__).parent / "cases"
CHANGELOG = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
[(VERSION, RELEASE)] = [(p.stem, json.loads(p.read_text())) for p in (CASES / "releases").iterdir()]
SINCE = CHANGELOG.partition(f"\n## {VERSION}")[0]
UPGRADES = "".join(re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", SINCE, re.MULTILINE | re.DOTALL))


def without_upgrade_step(broken):
    """A step names what breaks in full, as in ``fxgraft.regions.ordering_edges``."""
    return [name for name in broken if not re.search(f"`{re.escape(name)}[`( =]", UPGRADES)]


def accepts_every_old_call(new, old):
    def positional(parameters):
        return [p for p in parameters if p[1].startswith("POSITIONAL")]

    added = [p for p in new if p not in old]
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and all(parameter in new for parameter in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def broken_parts(name, old):
    new, dotted = surface.describe(pkgutil.resolve_name(name)), name.replace(":", ".")
    is_called_alike = accepts_every_old_call(new.get("parameters", []), old.get("parameters", []))
    if not (is_called_alike and set(old.get("bases", ())) <= set(new.get("bases", ()))):
        yield dotted
    for member, parameters in old.get("members", {}).items():
        now = new["members"].get(member)
        if now is None or not accepts_every_old_call(now, parameters):
            yield f"{dotted}.{member}"


def test_each_name_is_still_public_and_takes_what_it_took():
    public, broken = set(surface.public_names()), []
    for name, old in RELEASE["names"].items():
        broken += broken_parts(name, old) if name in public else [name.replace(":", ".")]
    assert not without_upgrade_step(broken)


def test_each_hook_still_offers_its_arguments():
    hooks = surface.hooks()
    broken = [hook for hook, old in RELEASE["hooks"].items() if set(old) - set(hooks.get(hook, ()))]
    assert not without_upgrade_step(broken)


@pytest.mark.parametrize("table", surface.TABLES)
def test_options_steps_and_flags_are_as_they_were(table):
    now = surface.TABLES[table]()
    broken = [key for key, old in RELEASE[table].items() if now.get(key, "missing") != old]
    assert not without_upgrade_step(key.split()[-1] for key in broken)


def test_a_break_with_no_upgrade_step_is_found():
    assert without_upgrade_step(["fxgraft.patterns.written_by", "fxgraft.Pass"]) == ["fxgraft.Pass"]


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (\S+)", CHANGELOG, re.MULTILINE)[1] == importlib.metadata.version(
        "fxgraft"
    )


def test_a_reproducer_finds_each_name_where_it_saved_it():
    saved = json.loads((CASES / "formats" / "reproducer-1-names.json").read_text())
    kept = (old for name, old in RELEASE["names"].items() if name in surface.public_names())
    saved += [old["saved_as"] for old in kept if "saved_as" in old]
    assert all(map(callable, map(Importer(), saved)))
