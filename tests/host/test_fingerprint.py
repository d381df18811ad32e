import importlib
import threading

import pytest

from fxgraft import Pass
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.backend.fingerprint import Unhashable, package_fingerprint, plugin_fingerprint
from fxgraft.testing import plugin


def fingerprint(extra):
    return plugin_fingerprint(Host({"only": [], "plugins": [extra]}).plugins[0])


def holding(state):
    return plugin("holder", Pass("a", lambda gm, ctx: bool(state)))


def test_what_a_plugin_closes_over_is_part_of_it():
    assert fingerprint(holding({"k": 2})) == fingerprint(holding({"k": 2}))
    assert fingerprint(holding({"k": 2})) != fingerprint(holding({"k": 3}))


def test_a_keyword_default_is_part_of_a_plugin():
    def scaling(k):
        return holding(lambda gm, *, k=k: k)

    assert fingerprint(scaling(2)) == fingerprint(scaling(2)) != fingerprint(scaling(3))


def test_state_with_no_stable_description_is_refused():
    with pytest.raises(Unhashable, match="lock"):
        fingerprint(holding(threading.Lock()))


def test_a_loose_module_is_hashed_with_the_helpers_that_it_imports(site):
    files = {"loose": "from loose_helper import K", "loose_helper": "K = 1", "bystander": ""}
    for name, source in files.items():
        (site.folder / f"{name}.py").write_text(source)
    module = importlib.import_module("loose")
    before = package_fingerprint(module)
    (site.folder / "bystander.py").write_text("edited = True")
    assert package_fingerprint(module) == before
    (site.folder / "loose_helper.py").write_text("K = 22")
    assert package_fingerprint(module) != before


def test_code_edited_after_its_import_does_not_take_a_fresh_process_key(site):
    package = site.install("edited", "K = 1")
    module = importlib.import_module(package.name)
    package_fingerprint(module)
    (package / "__init__.py").write_text("K = 22")
    stale = package_fingerprint(module)
    assert package_fingerprint(importlib.reload(module)) != stale
