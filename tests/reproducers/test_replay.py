import json
import shlex
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxgraft
from fxgraft import Pass
from fxgraft.cli.main import main
from fxgraft.explain.listing import lines
from fxgraft.graph.frozen import Freezer
from fxgraft.testing import Host, plugin
from support.boxed import step
from support.graphs import trace

SAMPLE = Path(__file__).parents[1] / "cases" / "formats" / "reproducer-1.json"
X = torch.ones(4)
MINE = """
    import fxgraft

    class Mine:
        @fxgraft.hookimpl
        def graph_passes(self):
            return [fxgraft.Pass("a", self.run, "pre_grad")]

        def run(self, gm, ctx):
            raise RuntimeError("no luck")
"""


def model(x, table, ids):
    rows = F.embedding(ids, table)[:, 1:] * torch.tensor([1.0, float("inf"), 3.0]).clamp(max=2)
    rows = torch.cond(x.sum() > 0, lambda r: r + 1, lambda r: r * 2, (rows,))
    return (rows.to(torch.float64) * x[..., None]).sin()


def fail(tmp_path, dynamic=False, **options):
    given = torch.rand(5) + 123.456, torch.randn(7, 4, requires_grad=True), torch.arange(5)
    with pytest.warns(fxgraft.PluginWarning) as warned:
        _, remarks = step(model, *given, dynamic=dynamic, reproducer_dir=tmp_path, **options)
    [remark] = [remark for remark in remarks if remark.status == "failed"]
    [warning] = [w for w in warned if w.category is fxgraft.PluginWarning]
    assert str(warning.message).endswith(remark.data["replay"])
    return remark.data["reproducer"]


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize(
    ("stage", "dynamic"), [("pre_grad", False), ("joint", True), ("post_grad", False)]
)
def test_the_replayed_pass_sees_the_same_graph(faulty, tmp_path, capsys, stage, dynamic):
    file = fail(tmp_path, dynamic, only=["faulty"], **{"faulty.stage": stage})
    assert main(["replay", file]) == 1
    printed = capsys.readouterr()
    assert "recurs" in printed.out and 'raise KeyError("halfway")' in printed.err
    first, second = faulty.SEEN
    if dynamic:  # the symbols are numbered anew
        first, second = ([(text.split(" = ")[1], at) for text, at in g] for g in faulty.SEEN)
    assert first == second
    faulty.MENDED = True
    assert main(["replay", file]) == 0


@pytest.mark.usefixtures("no_codegen")
def test_a_mismatch_replays_from_a_file_that_holds_none_of_the_data(faulty, tmp_path, capsys):
    file = fail(tmp_path, only=["faulty"], verify=True, **{"faulty.silent": True})
    assert main(["replay", file]) == 1
    assert (
        "recurs: plugin faulty failed: pass 'swap' was rolled back: verify"
        in capsys.readouterr().out
    )
    profiles = json.loads(Path(file).read_text())["inputs"].values()
    assert all(set(profile) == {"min", "max", "mean", "std"} for profile in profiles) and profiles


def test_the_printed_command_replays_a_plugin_from_a_module_and_never_runs_the_script(
    site, tmp_path
):
    (site.folder / "mine.py").write_text(textwrap.dedent(MINE))
    script = f"""
        import torch, mine

        open({str(tmp_path / "train.log")!r}, "w").write("a day of training")
        options = {{"plugins": [mine.Mine()], "on_error": "raise"}}
        options["reproducer_dir"] = {str(tmp_path / "a b")!r}
        try:
            torch.compile(lambda x: x.sin(), backend="fxgraft", options=options)(torch.ones(2))
        except Exception as error:
            print(error)
    """
    command = site.run(script).partition("Replay it with: ")[2].splitlines()[0]
    assert command.endswith("--plugin mine:Mine")
    (tmp_path / "train.log").write_text("two days of training")
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, cwd=site.folder)
    assert done.returncode == 1, done.stderr
    assert "recurs" in done.stdout and done.stdout.count("no luck") == 2
    assert (tmp_path / "train.log").read_text() == "two days of training"


def raises(gm, ctx):
    raise KeyError("always")


NAMED = plugin("local", Pass("a", raises))


def saving(folder, *plugins, reproducers=True):
    options = {"on_error": "warn", "reproducers": reproducers, "reproducer_dir": folder}
    return Host(*plugins, options=options)


def test_a_plugin_with_no_name_to_import_is_supplied_by_hand(tmp_path, capsys):
    with pytest.warns(fxgraft.PluginWarning, match="--plugin MODULE:NAME"):
        unnamed = plugin("local", Pass("a", raises))
        [remark] = saving(tmp_path, unnamed).run(trace(torch.sin, X))
    assert main(["replay", remark.data["reproducer"]]) == 2
    assert "cannot be imported by name" in capsys.readouterr().err
    assert main(["replay", remark.data["reproducer"], "--plugin", f"{__name__}:NAMED"]) == 1


def test_a_hook_that_fails_inside_a_pass_saves_the_graph_from_before_the_pass(tmp_path):
    def edit_then_ask(gm, ctx):
        [node] = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        node.target = torch.ops.aten.cos.default
        ctx.ask("propagate_scale", node=node, scales={})

    gm = trace(lambda x: x.sin(), X)
    plugins = plugin("asks", Pass("a", edit_then_ask)), plugin("b", propagate_scale=lambda: 1 / 0)
    with pytest.warns(fxgraft.PluginWarning):
        remarks = saving(tmp_path, *plugins).run(gm)
    text = Path(remarks[0].data["reproducer"]).read_text()
    assert "aten.sin.default" in text and "aten.cos" not in text
    assert "aten.cos" in lines(Freezer()(gm))[1].text


def test_a_failure_to_import_replays(site, tmp_path, capsys):
    site.install("broken", "import no_such_module")
    with pytest.warns(fxgraft.PluginWarning):
        [remark] = saving(tmp_path, "broken").run(trace(torch.sin, X))
    assert main(["replay", remark.data["reproducer"]]) == 1
    assert "no_such_module" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_costs_only_the_reproducer(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    gm = trace(lambda x: x.sin(), X)
    with pytest.warns(fxgraft.PluginWarning, match="No reproducer could be saved") as warned:
        [remark] = saving(tmp_path / "file" / "below", NAMED).run(gm)
    assert len(warned) == 1 and remark.status == "failed"
    torch.testing.assert_close(gm(X), X.sin())


@pytest.mark.filterwarnings("ignore::fxgraft.PluginWarning")
@pytest.mark.parametrize(("wanted", "files"), [(True, 1), (False, 0)])
def test_a_repeated_failure_is_one_file_or_none(tmp_path, wanted, files):
    for _ in range(2):
        saving(tmp_path, NAMED, reproducers=wanted).run(trace(torch.sin, X))
    assert len(list(tmp_path.iterdir())) == files


def test_the_sample_of_version_1_replays(faulty, capsys):
    assert main(["replay", str(SAMPLE)]) == 1
    assert (
        "recurs: plugin faulty failed: pass 'swap' was rolled back: verify"
        in capsys.readouterr().out
    )


def test_a_graph_that_makes_no_sense_is_called_corrupt(faulty, tmp_path, capsys):
    saved = json.loads(SAMPLE.read_text())
    del saved["step"]["graph"]["nodes"][:4]
    (tmp_path / "bad.json").write_text(json.dumps(saved))
    assert main(["replay", str(tmp_path / "bad.json")]) == 2
    assert "corrupt" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["/a/\ud800", "/a/\0"])
def test_a_path_that_no_file_can_have_is_refused_in_one_line(capsys, path):
    assert main(["replay", path]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert len(line) < 200 and "path" in line


@pytest.mark.parametrize(
    ("name", "shown"), [("mode", "_set_grad_enabled"), ("fence", "fxgraft.pin")]
)
def test_a_sample_that_names_code_which_has_moved_replays_whole(
    faulty, capsys, monkeypatch, name, shown
):
    graphs, run = [], faulty.run
    monkeypatch.setattr(faulty, "run", lambda gm, ctx: graphs.append(Freezer()(gm)) or run(gm, ctx))
    assert main(["replay", str(SAMPLE.with_stem(f"reproducer-1-moved-{name}"))]) == 1
    printed = capsys.readouterr().out
    assert "recurs" in printed and "Not found" not in printed
    assert any(shown in line.text for line in lines(graphs[0]))
    if name == "mode":
        assert [call.meta["fxgraft_mode"].grad for call in graphs[0].calls[:3]] == [
            True,
            False,
            False,
        ]


class Layer(torch.nn.Linear):
    """A class of the user's, which a replay does not import."""


def checkpointed_loss(model, x, labels):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = checkpoint(model[:3], x, use_reentrant=False).float()
    hidden = hidden * torch.vmap(torch.sin)(hidden.T).T.max(1, keepdim=True).values
    return F.cross_entropy(model[3](hidden.sin()), labels)


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad", "schedule"])
def test_no_call_or_module_of_a_real_step_is_lost_in_a_replay(faulty, tmp_path, capsys, stage):
    def look(gm, ctx):
        if len(gm.graph.nodes) > 15:
            seen.append([(n.op, str(n.target), ctx.module_path(n)) for n in gm.graph.nodes])
            raise KeyError("always")

    seen, faulty.run = [], look
    model = torch.nn.Sequential(Layer(16, 16), torch.nn.GELU(), torch.nn.Dropout(), Layer(16, 512))
    options = {"faulty.stage": stage, "chunking.chunk_bytes": "32KiB", "reproducer_dir": tmp_path}
    given = torch.randn(128, 16), torch.randint(512, (128,))
    with pytest.warns(fxgraft.PluginWarning):
        _, remarks = step(lambda *args: checkpointed_loss(model, *args), *given, **options)
    [file] = [remark.data["reproducer"] for remark in remarks if remark.status == "failed"]
    assert main(["replay", file]) == 1 and "Not found" not in capsys.readouterr().out
    first, second = seen
    assert first == second and any(module for *_, module in first)
    assert ("fxgraft_chunking" in str(second)) == (stage in ("post_grad", "schedule"))
