import json
import textwrap
import uuid
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

from fxgraft.cli.main import main
from fxgraft.explain import listing, memory
from fxgraft.graph.frozen import Freezer
from fxgraft.measure import peak_memory
from fxgraft.testing import plugin
from support.boxed import step
from support.graphs import retarget, trace

SAMPLE = Path(__file__).parents[1] / "cases" / "formats" / "report-1.json"
HOSTILE = '</style></title><script>alert(1)</script><img src=x onerror="a">[bold red]\x1b[2J'
LOSS = """
    import sys, torch, torch.nn.functional as F

    def loss(x, w, labels):
        return F.cross_entropy(x @ w.T, labels)

    x, w = torch.randn(512, 16, requires_grad=True), torch.randn(2048, 16, requires_grad=True)
    options = {"only": ["chunking"], "chunking.chunk_bytes": "256KiB"}
    compiled = torch.compile(loss, backend="fxgraft", options=options)
    compiled(x, w, torch.randint(2048, (512,))).backward()
    print("arguments:", __name__, sys.argv[1:])
"""
PLUGIN = """
    import time, torch, fxgraft

    def run(gm, ctx):
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
            ctx.remark("declined", "rule matched nothing: too small", node, pattern="rule")

    @fxgraft.hookimpl
    def graph_passes():
        return [fxgraft.Pass("swap", run), fxgraft.Pass("nap", lambda *_: time.sleep(0.05))]
"""
SINE = """
    import torch
    torch.compile(lambda x: x.sin(), backend="fxgraft", options={"only": ["swaps"]})(torch.ones(4))
"""


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    """Explain a script, and return the exit code, the output and the JSON report."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments, options=()):
        torch.compiler.reset()
        Path("train.py").write_text(textwrap.dedent(script))
        outputs = ["--json", "report.json", "--html", "report.html"]
        code = main(["explain", *outputs, *options, "train.py", *arguments])
        return (
            code,
            "".join(capsys.readouterr()),
            json.loads((tmp_path / "report.json").read_text()),
        )

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("no_codegen")
def test_a_chunked_loss_is_explained_in_all_three_forms(explain):
    code, printed, report = explain(LOSS, "--lr", "3", "--help")
    assert code == 0 and "arguments: __main__ ['--lr', '3', '--help']" in printed
    line = "return F.cross_entropy(x @ w.T, labels)"
    assert "applied  chunked logits" in printed and f"train.py:5  {line}" in printed
    assert (report["format"], report["version"]) == ("fxgraft-report", 1)
    [joint] = [stage for stage in report["graphs"][0]["stages"] if stage["stage"] == "joint"]
    before, after = (joint["memory"][when]["peak_bytes"] for when in ("before", "after"))
    assert before >= 512 * 2048 * 4 > 4 * after and after > 256 * 1024
    page = Page("report.html")
    assert line in page.text and "+ loop" in page.text and "- mm: float32[512, 2048]" in page.text
    assert page.tags.count("svg") == 2


@pytest.mark.usefixtures("graph_caches")
def test_a_warm_cache_hides_no_pass_unless_asked_and_then_says_so(site, explain):
    site.install("swaps", PLUGIN + f"    # {uuid.uuid4()}")
    explain(SINE, options=["--use-cache"])
    _, printed, warm = explain(SINE, options=["--use-cache"])
    assert "Loaded from the cache" in printed and "Time in each pass" not in printed
    assert [remark["cached"] for remark in warm["graphs"][0]["remarks"]] == [True, True]

    _, printed, report = explain(SINE)
    assert "cache" not in printed.replace(str(Path.cwd()), "")
    assert "nearest miss  rule matched nothing: too small" in printed
    passes = {p["name"]: p for stage in report["graphs"][0]["stages"] for p in stage["passes"]}
    assert passes["nap"]["seconds"] >= 0.05 and not passes["nap"]["changed"]
    assert [row[0] for row in passes["swap"]["diff"] if "aten." in row[1]] == ["-", "+"]


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("import os, sys; os.chdir('/'); sys.exit(3)", 3, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_a_script_that_fails_is_still_reported(site, explain, ending, code, said):
    site.install("swaps", PLUGIN)
    exit_code, printed, report = explain(SINE + f"    {ending}")
    assert exit_code == report["exit_code"] == code and said in printed and "runpy" not in printed
    assert len(report["graphs"]) == 1


@pytest.mark.usefixtures("no_codegen")
def test_each_graph_is_reported_once_from_any_thread(explain):
    script = """
        import threading, torch

        def model(x, scale):
            x = x.sin()
            torch._dynamo.graph_break()
            return torch.nn.functional.dropout(x, scale)

        compiled = torch.compile(model, backend="fxgraft", dynamic=True)
        thread = threading.Thread(target=compiled, args=(torch.ones(4), 0.5))
        thread.start()
        thread.join()
    """
    _, printed, report = explain(script)
    assert [graph["error"] for graph in report["graphs"]] == ["", ""] and "Graph 2 of 2" in printed


def test_a_script_that_never_compiles_is_told_so(explain):
    code, printed, report = explain("pass")
    assert code == 0 and 'backend="fxgraft"' in printed and report["graphs"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a script"),
        (["missing.py"], "no script missing.py"),
        (["--html", "nowhere/a.html", "train.py"], "folder is missing"),
        (["--json", "train.py", "train.py"], "would overwrite"),
        (["--json", ".", "train.py"], "is a folder"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(arguments, message, explain, capsys):
    Path("train.py").write_text("print('ran')")
    assert main(["explain", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.usefixtures("no_codegen")
def test_nothing_is_recorded_or_verified_unless_asked(monkeypatch):
    from fxgraft import Pass

    monkeypatch.setattr(Freezer, "__call__", lambda *_: pytest.fail("froze a graph"))
    swap = retarget(torch.ops.aten.sin.default, torch.ops.aten.cos.default)
    _, remarks = step(torch.sin, torch.ones(4), only=[], plugins=[plugin("p", Pass("a", swap))])
    assert [remark.status for remark in remarks] == ["applied"]


def test_the_sample_of_version_1_opens_with_its_timeline_and_source(tmp_path, capsys):
    assert main(["explain", "--load", str(SAMPLE), "--html", str(tmp_path / "a.html")]) == 0
    assert "applied  chunked logits" in capsys.readouterr().out
    page = Page(tmp_path / "a.html")
    assert ("class", "communication") in page.attributes and "Generated source" in page.text


def test_every_string_stays_text_and_the_page_fetches_nothing(tmp_path, capsys):
    def spoil(value, key=None):
        if isinstance(value, dict):
            return {k + HOSTILE * (key == "sources"): spoil(v, k) for k, v in value.items()}
        if isinstance(value, list):
            return [spoil(item) for item in value]
        is_text = isinstance(value, str) and len(value) > 1 and key != "format"
        return value + HOSTILE if is_text else value

    (tmp_path / "a.json").write_text(json.dumps(spoil(json.loads(SAMPLE.read_text()))))
    main(["explain", "--load", str(tmp_path / "a.json"), "--html", str(tmp_path / "a.html")])
    shown, printed = HOSTILE.replace("\x1b", "\\x1b"), capsys.readouterr().out
    assert shown in printed and "\x1b" not in printed
    page = Page(tmp_path / "a.html")
    assert shown in page.text and "url(" not in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    names = {name for name, _ in page.attributes}
    assert "src" not in names and not any(name.startswith("on") for name in names)
    assert all(value.startswith("#") for name, value in page.attributes if name == "href")


def test_the_memory_estimate_follows_lifetimes_views_and_fusion():
    def fn(x):
        a = x @ x
        b = a.t() @ x
        return ((b @ x).sin() * 2).sum(0)

    x = torch.ones(64, 64)
    curve = memory.curve(Freezer()(trace(fn, x)))
    assert [count // x.nbytes for count in curve["live_bytes"]] == [1, 2, 2, 1, 0]


def test_the_memory_estimate_is_near_what_inductor_takes():
    def fn(x):
        return ((x @ x).relu() @ x).sin().mul(2).sum(1)

    x, compiled = torch.ones(256, 256), torch.compile(fn)
    compiled(x)
    estimate = memory.curve(Freezer()(trace(fn, x)))["peak_bytes"]
    assert estimate == pytest.approx(peak_memory(lambda: compiled(x)), rel=0.05)


def test_a_diff_folds_what_did_not_change():
    before = [listing.Line(f"line {i}", "") for i in range(100)]
    after = [*before[:50], listing.Line("new", "model.py:1"), *before[51:]]
    rows = listing.diff(before, after)
    assert "".join(row[0] for row in rows) == "@  -+  @"
    assert (rows[0][1], rows[4][2], rows[-1][1]) == ("48 unchanged", "model.py:1", "47 unchanged")


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("name", ['say "hi".py', "it's, line 3.py", "two\nlines.py", "é\\b.py"])
def test_any_name_of_a_script_keeps_its_source_lines(name, tmp_path):
    script, line = tmp_path / name, 'return x.sin()  # File "other.py", line 1, in f'
    script.write_text(
        f"import torch\n@torch.compile(backend='fxgraft')\ndef f(x):\n    {line}\nf(torch.ones(2))"
    )
    assert main(["explain", "--json", str(tmp_path / "a.json"), str(script)]) == 0
    assert json.loads((tmp_path / "a.json").read_text())["sources"] == {f"{script}:4": line}


@pytest.mark.usefixtures("no_codegen")
def test_a_report_of_a_plugin_with_very_deep_data_opens(site, explain):
    deep = 'pattern=__import__("json").loads("[" * 300 + "]" * 300)'
    site.install("swaps", PLUGIN.replace('pattern="rule"', deep))
    assert "too small" in explain(SINE)[1] and main(["explain", "--load", "report.json"]) == 0


def test_a_strangers_report_cannot_dictate_the_command_to_paste(tmp_path, capsys):
    report, file = json.loads(SAMPLE.read_text()), str(tmp_path / "a; b.json")
    report["graphs"][0]["remarks"][0]["data"] = {"reproducer": file, "replay": "echo gotcha"}
    Path(file).write_text(json.dumps(report))
    assert main(["explain", "--load", file]) == 0
    printed = capsys.readouterr().out
    assert f"-m fxgraft replay '{file}'" in printed and "gotcha" not in printed
