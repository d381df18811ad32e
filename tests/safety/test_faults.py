"""Each fault recovers or gives a clear error, and the next compile is right."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchSubclassWrapper
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

import fxgraft
from fxgraft import Arg, CallFunction, Pass, testing
from support.losses import assert_same

aten = torch.ops.aten
OPTIONS = {"chunking.chunk_bytes": "4KiB"}


def loss(x, w, y):
    return F.cross_entropy(x @ w.T, y)


def step(options=OPTIONS, reset=True, speaker="chunking"):
    """Compile and train once, check the gradient, and return the first remark of ``speaker``."""
    if reset:
        torch.compiler.reset()
    x, w, y = torch.randn(40, 8), torch.randn(136, 8, requires_grad=True), torch.arange(40)
    with fxgraft.record() as report:
        compiled = torch.compile(loss, backend="fxgraft", options=options)
        assert_same(*(torch.autograd.grad(fn(x, w, y) * -2.5, w) for fn in (compiled, loss)))
    assert "failed" not in {remark.status for remark in report.remarks}
    return next(remark for remark in report.remarks if remark.plugin == speaker)


def entries():
    folders = (Path(cache_dir(), name) for name in ("fxgraph", "aotautograd"))
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "overwritten": lambda data: data[:64] + b"\xff" * 64 + data[128:],
    "remarks garbled": lambda data: data.replace(b'"status": "applied"', b'"status"; "applied"'),
    "remarks altered": lambda data: data.replace(b'"status": "applied"', b'"statue": "applied"'),
}


@pytest.mark.usefixtures("graph_caches")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_gives_the_right_result(damage):
    mark = uuid.uuid4().hex
    options = OPTIONS | {
        "plugins": [
            testing.plugin(
                mark, Pass("mark", lambda gm, ctx: ctx.remark("declined", mark), "joint")
            )
        ]
    }
    before = entries()
    assert not step(options).cached
    ours = [path for path in entries() - before if mark.encode() in path.read_bytes()]
    assert ours
    for path in ours:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    if "remarks" in damage:  # the code is whole, and only the report suffers
        assert "are damaged" in step(options, speaker="fxgraft").message
    else:
        assert not step(options).cached
        assert step(options).cached


def interrupt(gm, ctx):
    for node in gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        node.target = aten.add.Tensor
    signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("graph_caches")
@pytest.mark.parametrize(
    "site", ["pre_grad forward", "joint joint", "post_grad forward", "post_grad backward"]
)
def test_ctrl_c_in_a_pass_leaves_nothing_behind(site, tmp_path):
    stage, phase = site.split()
    (flag := tmp_path / uuid.uuid4().hex).touch()

    def run(gm, ctx):
        if ctx.phase == phase and flag.exists():
            flag.unlink()
            interrupt(gm, ctx)

    def state():
        switch = functorch_config.remat_using_tags_for_fwd_loss_bwd_graph
        return config.get_config_copy(), switch, AOTDispatchSubclassWrapper.post_compile

    options = OPTIONS | {"plugins": [testing.plugin("slow", Pass("slow", run, stage))]}
    before, handler = state(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(options)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert state() == before and not [name for name in counters["inductor"] if "fxgraft" in name]
    if phase == "backward":  # the same compiled function, whose backward was half edited
        x, w, y = torch.randn(40, 8), torch.randn(136, 8, requires_grad=True), torch.arange(40)
        compiled = torch.compile(loss, backend="fxgraft", options=options)
        assert_same(*(torch.autograd.grad(fn(x, w, y) * -2.5, w) for fn in (compiled, loss)))
    assert step(options, reset=phase == "backward").status == "applied"


def test_two_threads_train_with_different_options():
    start = threading.Barrier(2)

    def train(rows):
        start.wait()
        return step({"chunking.chunk_bytes": rows * 136 * 4}, reset=False).data["chunk_rows"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, (7, 11))) == [7, 11]


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
def test_rules_that_rewrite_each_other_come_to_an_end(stage):
    rules = fxgraft.PatternSet()
    for sweep in range(3):
        for op, other in (
            (aten.sin.default, lambda x: -torch.cos(x + torch.pi / 2)),
            (aten.cos.default, lambda x: torch.sin(x + torch.pi / 2)),
        ):
            rules.replace(CallFunction(op, Arg()), sweep=sweep, stage=stage)(other)
    host = testing.Host(
        testing.plugin("loop", match_pattern=lambda node, ctx: rules.match(node, ctx))
    )
    remarks = testing.check_rewrite(host, lambda x: x.sin() + x.cos(), torch.randn(5))
    assert sum(remark.data.get("matches", 0) for remark in remarks) == 6


SCRIPT = """
import json, torch, fxgraft
x, w = torch.ones(4, 4), torch.ones(4, 4, requires_grad=True)
try:
    with fxgraft.record() as report:
        torch.compile(lambda x, w: x @ w + x, backend="fxgraft")(x, w).sum().backward()
    print(json.dumps([w.grad.sum().item(), [[r.status, r.cached] for r in report.remarks]]))
except Exception as error:
    print(json.dumps(str(error)))
"""


def start_process(cache, *prefix):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [*prefix, sys.executable, "-c", SCRIPT]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def result_of(process):
    return json.loads(process.communicate()[0])


def test_two_processes_fill_one_cache_and_a_read_only_one_is_named(tmp_path):
    cache = tmp_path / "cache"
    for total, remarks in map(result_of, [start_process(cache), start_process(cache)]):
        assert total == 64 and [status for status, _ in remarks] == ["applied"]
    assert result_of(start_process(cache)) == [64, [["applied", True]]]

    # root writes anywhere, until it gives up that right.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if as_user and not shutil.which("setpriv"):
        pytest.skip("root cannot make a folder read-only without setpriv")
    (locked := tmp_path / "locked").mkdir(mode=0o555)
    error = result_of(start_process(locked, *as_user))
    assert str(locked) in error and "TORCHINDUCTOR_CACHE_DIR" in error
