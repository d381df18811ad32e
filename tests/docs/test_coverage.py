"""Every hook, option, command and checker is documented, and every link leads somewhere."""

import dataclasses
import inspect
import re

import pytest

from fxgraft import hookspecs, testing
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.cli.main import COMMANDS
from fxgraft.host.registration import hook_names
from support.pages import DOCS, PAGES, blocks
from support.surface import public_names

EVERYTHING = "\n".join(page.read_text() for page in PAGES)


def built_ins():
    return [
        plugin
        for plugin in Host({"enable": ["budget", "layers", "lazy"]}).plugins
        if plugin.builtin
    ]


def has_row(text, name):
    return re.search(rf"^\| [^|]*`{re.escape(name)}`[^|]*\|.*\w", text, re.MULTILINE)


@pytest.mark.parametrize("hook", hook_names())
def test_a_hook_has_a_section_with_its_signature_and_a_checked_example(hook):
    spec = getattr(hookspecs, hook)
    assert spec.__doc__
    _, heading, rest = (DOCS / "hooks.md").read_text().partition(f"\n## {hook}\n")
    assert heading, f"docs/hooks.md has no section for {hook}"
    section = rest.partition("\n## ")[0]
    assert f"`{hook}({', '.join(inspect.signature(spec).parameters)})`" in section
    code = "".join(block.code for block in blocks(section) if block.language == "python")
    assert f"@fxgraft.hookimpl\ndef {hook}(" in code and "testing.check_" in code


def test_an_option_of_the_host_has_help_and_a_row_on_the_options_page():
    page = (DOCS / "options.md").read_text()
    fields = dataclasses.fields(Host().options)
    assert not [f.name for f in fields if not (f.metadata.get("help") and has_row(page, f.name))]


def test_a_built_in_has_a_page_with_its_limits_and_a_row_for_each_option():
    assert built_ins()
    for plugin in built_ins():
        page = (DOCS / f"{plugin.name}.md").read_text()
        assert re.search("^## .*limits", page, re.MULTILINE | re.IGNORECASE), plugin.name
        for field in dataclasses.fields(plugin.options) if plugin.options else ():
            name = f"{plugin.name}.{field.name}"
            assert field.metadata.get("help"), f"{name} has no help"
            assert has_row(page, name) or has_row(page, field.name), f"{name} has no docs"


def test_each_public_name_is_in_the_reference_under_its_module():
    page = (DOCS / "api.md").read_text()
    # A module has a section, or a row of a table.
    texts = {section.partition("\n")[0]: section for section in page.split("\n## ")}
    texts |= dict(re.findall(r"^\| `(fxgraft\.[\w.]+)` (.*)", page, re.MULTILINE))
    texts["fxgraft.patterns"] += texts["fxgraft"]
    names = (name.split(":") for name in public_names())
    assert not [(m, name) for m, name in names if not re.search(f"`{name}[`(]", texts.get(m, ""))]


def test_each_command_is_shown():
    assert not [name for name in COMMANDS if f"fxgraft {name}" not in EVERYTHING]


def test_each_name_of_the_kit_is_on_its_page():
    page = (DOCS / "testing.md").read_text()
    members = [name for name in dir(testing.Host()) if not name.startswith("_")]
    assert not [name for name in testing.__all__ + members if not re.search(f"`{name}[`(]", page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
