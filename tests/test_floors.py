"""What import-linter cannot see: single names, and names in strings."""

import ast
import importlib
import re

import pytest

from support.pages import CHECKOUT

BUILT_INS = sorted((CHECKOUT / "plugins").glob("fxgraft_*"))


@pytest.mark.parametrize("package", BUILT_INS, ids=lambda path: path.name)
def test_a_built_in_imports_only_public_names(package):
    private = []
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "fxgraft":
                module = importlib.import_module(node.module)
                public = getattr(module, "__all__", ())
                names = [alias.name for alias in node.names if alias.name not in public]
                # import-linter judges the modules.
                private += [n for n in names if not is_submodule(module, n)]
    assert not private


def is_submodule(package, name):
    return hasattr(package, "__path__") and importlib.util.find_spec(f"{package.__name__}.{name}")


def test_the_core_names_no_built_in_in_a_string():
    names = "|".join(path.name.removeprefix("fxgraft_") for path in BUILT_INS)
    files = (CHECKOUT / "core").rglob("*.py")
    assert not [f.name for f in files if re.search(f'"(fxgraft_)?({names})"', f.read_text())]
