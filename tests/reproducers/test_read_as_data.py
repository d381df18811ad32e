"""A stranger's reproducer imports nothing and calls nothing that could reach outside the replay."""

import json
import sys
from pathlib import Path

import pytest
import torch

from fxgraft.cli.main import main

SAMPLE = Path(__file__).parents[1] / "cases" / "formats" / "reproducer-1-moved-fence.json"
TENSOR = {"dtype": "float32", "device": "cpu", "shape": [4], "strides": [1], "grad": None}
X = {"node": "x_1"}
MARK = "mark"
"""The file or folder that each of these reproducers tries to make."""
MAKES_IT = f"__import__('os').mkdir('{MARK}')"
FROM_FILE = ["aten.from_file.default", [MARK, True, 4], {}]
OPENS_IT = "torch.serialization:_open_file"


@pytest.fixture
def replay(faulty, tmp_path, monkeypatch, capsys):
    """Replay the sample after an edit, with verify on so that its graph runs on real tensors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(edit, *flags):
        saved = json.loads(SAMPLE.read_text())
        saved["options"] |= {"verify": True, "faulty.silent": True}
        edit(saved)
        Path("sent.json").write_text(json.dumps(saved))
        search = set(sys.path)
        code = main(["replay", "sent.json", *flags])
        assert not Path(MARK).exists() and set(sys.path) - search <= {""}
        return code, "".join(capsys.readouterr())

    return run


def node(target, *args, op="call_function", name="added", val=None, meta=(), **kwargs):
    meta = {"val": val or {"tensor": TENSOR}, **dict(meta)}
    return {"name": name, "op": op, "target": target, "args": args, "kwargs": kwargs, "meta": meta}


def adding(*nodes, **constants):
    def edit(saved):
        graph = saved["step"]["graph"]
        graph["nodes"][1:1] = nodes
        graph["constants"] = constants

    return edit


def op(name):
    return {"op": [name, None]}


def observing(call):
    return op("fxgraft.observe.default"), call, [], []


def test_the_edits_of_these_tests_do_reach_a_graph_that_runs(replay):
    code, printed = replay(adding(node({"import": "torch:cos"}, X), node("t", X, op="call_method")))
    assert code == 1 and "verify found" in printed and "Not found" not in printed


@pytest.mark.parametrize(
    "nodes",
    [
        [node({"import": "os:mkdir"}, MARK)],
        [node({"import": "torch:os.mkdir"}, MARK)],
        [node({"import": "builtins:eval"}, MAKES_IT)],
        [node({"import": "torch:save"}, X, MARK)],
        [node({"import": "torch:from_file"}, MARK, True, 4)],
        [node({"import": OPENS_IT}, MARK, "w")],
        [node({"import": "_operator:call"}, {"import": "os:mkdir"}, MARK)],
        [node({"import": "fxgraft.formats:write_whole"}, MARK, "")],
        [node({"record": ["os:mkdir", {"path": MARK}]})],
        [node(op("aten.from_file.default"), MARK, True, 4)],
        [node(op("aten.save"), X, MARK)],
        [node(op("import_module"), "bait")],
        [node({"higher_order_op": "wrap"}, {"import": "torch:save"}, X, MARK)],
        [node({"higher_order_op": "call_torchbind"}, X, "numpy")],
        [node({"import": "builtins:getattr"}, X, "__class__")],
        [node("untyped_storage", X, op="call_method")],
        [node(f"t() and {MAKES_IT} and x_1.t", X, op="call_method")],
        [node("numpy", X, op="call_method"), node("dump", {"node": "added"}, op="call_method")],
        [node(*observing(json.dumps([op(FROM_FILE[0]), FROM_FILE[1], {"dict": []}])))],
        [node(*observing(json.dumps([3, [FROM_FILE], [], [], {}])))],
        [node(*observing(json.dumps([3, [["load_library", ["a.so"], {}]], [], [], {}])))],
        [node(*observing(json.dumps([3, [], [], [], {"cpp.cxx": "mkdir"}])))],
        [
            node({"import": "_operator:add"}, '[{"op": ["aten.from_', 'file", 0]}]', name="text"),
            node(*observing({"node": "text"})),
        ],
    ],
    ids=lambda nodes: str([nodes[-1]["target"], *nodes[-1]["args"]])[:70],
)
def test_a_call_that_is_not_known_to_be_harmless_gets_a_stand_in(replay, nodes):
    code, printed = replay(adding(*nodes))
    assert code in (0, 1) and "not safe to call" in printed


@pytest.mark.parametrize(
    "value",
    [
        {"record": ["os:mkdir", {"path": MARK}]},
        {"record": [OPENS_IT, {"name": MARK, "mode": "w"}]},
        {"enum": ["os:environ", "HOME"]},
        {"object": [OPENS_IT, {}]},
        {"import": "bait:anything"},
        {"op": ["bait.op.default", "bait"]},
        {"torch": "save"},
        {"symbolic": [MAKES_IT, 3]},
        {"symbolic": ["9**9**9**9", 3]},
        {"symbolic": ["'a' * 10**12", 3]},
    ],
    ids=str,
)
@pytest.mark.parametrize("where", ["meta", "argument", "option", "constant"])
def test_no_value_imports_or_calls_what_it_names(replay, site, tmp_path, where, value):
    (site.folder / "bait.py").write_text(MAKES_IT)
    edit = {
        "meta": adding(node(op("aten.cos.default"), X, meta={"custom": value})),
        "argument": adding(node(op("aten.mul.Tensor"), X, value)),
        "option": lambda saved: saved["options"].update({"faulty.silent": value}),
        "constant": adding(node("c", op="get_attr"), c={"like": value}),
    }[where]
    code, printed = replay(edit)
    assert "bait" not in sys.modules and (
        code != 2 or printed.splitlines()[-1].startswith("fxgraft: ")
    )


@pytest.mark.parametrize(
    "edit",
    [
        adding(node(f"y={MAKES_IT}", op="placeholder")),
        adding(node(op("aten.cos.default"), X, **{f"a={MAKES_IT}, b": 1})),
        adding(node(op("aten.cos.default"), X, name=f"{MAKES_IT}; y")),
        adding(node(f'a", {MAKES_IT}, "', op="get_attr")),
        adding(**{f'a", {MAKES_IT}, "': {"like": {"tensor": TENSOR}}}),
        adding(forward={"like": {"tensor": TENSOR}}),
        adding(node("__class__.__init__", op="call_module")),
    ],
)
def test_no_name_becomes_code(replay, edit):
    code, printed = replay(edit)
    assert code == 2 and "is not a valid name" in printed.splitlines()[-1]


@pytest.mark.parametrize(
    "place",
    [
        "bait",
        {"import": "bait:Plugin"},
        {"object": ["bait:Plugin", {}]},
        {"object": ["__main__:Plugin", {}]},
        {"record": ["os:mkdir", {"path": MARK}]},
    ],
    ids=str,
)
def test_a_plugin_that_is_not_installed_waits_for_its_flag(replay, site, place):
    (site.folder / "bait.py").write_text(MAKES_IT)

    def edit(saved):
        saved["plugins"][0] |= {"installed": False, "object": place}
        script = str(site.folder / "bait.py")
        saved["imports"] = {"path": ["/elsewhere"], "files": {"__main__": script}, "script_line": 9}

    code, printed = replay(edit)
    flag = "bait" if "bait" in str(place) else "MODULE:NAME"
    assert code == 2 and f"pass --plugin {flag}" in printed and "bait" not in sys.modules


def test_an_object_that_the_first_release_stored_gets_its_attributes_back(replay, site):
    (site.folder / "mine.py").write_text(
        "import fxgraft\n"
        "class Mine:\n"
        "    def __init__(self, key): self.key = key\n"
        "    @fxgraft.hookimpl\n"
        "    def graph_passes(self):\n"
        "        return [fxgraft.Pass('swap', lambda *_: {}[self.key], 'schedule')]\n"
    )

    def storing(state):
        def edit(saved):
            saved["plugins"][0] |= {"installed": False, "object": {"object": ["mine:Mine", state]}}
            saved["options"] = {}

        return edit

    code, printed = replay(storing({"key": "stored"}), "--plugin", "mine:Mine")
    assert code == 1 and "KeyError: 'stored'" in printed
    code, printed = replay(storing({}), "--plugin", "mine:Mine")
    assert code == 2 and "make the object in a module" in printed


def test_an_op_that_has_moved_since_the_first_release_is_found(replay):
    code, printed = replay(adding(node(op("fxgraft_chunking.keep.default"), X)))
    assert code == 1 and "verify found" in printed and "Not found" not in printed


def test_a_custom_op_is_real_once_the_flag_names_its_module(replay, site):
    (site.folder / "my_ops.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('sent::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x\n"
        "twice.register_fake(torch.empty_like)\n"
    )
    edit = adding(node({"op": ["sent.twice.default", "my_ops"]}, X))
    assert "pass --plugin my_ops" in replay(edit)[1] and "my_ops" not in sys.modules
    code, printed = replay(edit, "--plugin", "my_ops")
    assert code == 1 and "verify found" in printed and "Not found" not in printed


@pytest.mark.parametrize(
    "options",
    [
        {"inductor.cpp.cxx": "mkdir"},
        {"inductor": {"dict": [["cpp.cxx", "mkdir"]]}},
        {"plugins": ["bait"]},
        {"faulty.stage": "../train.log"},
    ],
    ids=str,
)
def test_an_option_names_no_program_and_no_path(replay, faulty, site, options):
    (site.folder / "bait.py").write_text(MAKES_IT)
    seen = []
    faulty.run = lambda gm, ctx: seen.append((ctx.options, torch._inductor.config.cpp.cxx))

    def edit(saved):
        saved["step"]["stage"], saved["options"] = "post_grad", options

    assert replay(edit)[0] == 0
    assert seen == [(faulty.Options(), torch._inductor.config.cpp.cxx)]
