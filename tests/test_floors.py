"""What the linters cannot see: single names, names in strings, and any private name of torch."""

import ast
import importlib
import re
import tomllib
from fnmatch import fnmatch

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


def private_torch_names(source):
    """Those that it imports or reaches by attribute, under any alias."""
    nodes = list(ast.walk(ast.parse(source)))
    bound, paths = {"torch": "torch"}, set()
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths |= {prefix + alias.name for alias in node.names}
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            paths.add(f"{bound.get(root)}.{rest}")
    return {path for path in paths if re.match(r"torch(?!\.ops\.)(\.\w+)*\._(?!_)", path)}


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import torch._refs", True),
        ("from torch._refs import add", True),
        ("from torch.fx.node import _side_effectful_functions as impure", True),
        ("import torch.fx; torch.fx._pytree.tree_flatten_spec(x)", True),
        ("import torch.distributed as dist; dist._functional_collectives", True),
        ("from torch.amp import autocast_mode; autocast_mode._enter_autocast", True),
        ("import torch; torch.ops.aten._softmax, torch.ops._c10d_functional", False),
        ("import torch; torch.__version__, torch.nn.functional.relu_, other._field", False),
    ],
)
def test_a_private_name_of_torch_is_recognised(source, is_private):
    assert bool(private_torch_names(source)) == is_private


def test_private_names_of_torch_stand_only_where_ruff_allows_them():
    lint = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]
    exempt = [glob for glob, rules in lint["per-file-ignores"].items() if "TID251" in rules]
    found = {
        str(file.relative_to(CHECKOUT)): names
        for folder in ("core", "plugins", "plugin_template/src")
        for file in (CHECKOUT / folder).rglob("*.py")
        if not any(fnmatch(str(file.relative_to(CHECKOUT)), glob) for glob in exempt)
        if (names := private_torch_names(file.read_text()))
    }
    assert not found


def test_a_built_in_has_at_most_one_file_of_internals():
    assert all(len(list(package.rglob("internals.py"))) <= 1 for package in BUILT_INS)
