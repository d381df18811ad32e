"""Runs the overlap plugin on graphs, and reads the order of generated code."""

import re

import torch
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode

import fxgraft
from fxgraft.inductor.fences import PIN as fence
from fxgraft.testing import Host

_CALL = re.compile(
    r"_c10d_functional\.(all_gather|reduce_scatter|all_reduce|all_to_all|wait)\w*\.default\("
    r"|extern_kernels\.(\w+)\(|\b(cpp_fused\w*?)_\d+\("
)


def _host(plugins, options):
    return Host("overlap", *plugins, options={"overlap": options})


def detect(gm, **options):
    return _host((), options).ask("detect_regions", gm=gm)


def schedule(gm, *plugins, phase="inference", **options):
    """Run the schedule stage on ``gm``, and return the remarks."""
    return _host(plugins, options).run(gm, "schedule", phase)


def ops_of(nodes):
    """The short names of the ops among ``nodes``."""
    calls = (node for node in nodes if node.op == "call_function" and node.target is not fence)
    names = (node.target.__name__.partition(".")[0] for node in calls)
    return [re.sub("(_into)?_tensor$|_single$", "", name) for name in names]


def calls_in(code):
    """The kernels, collectives and waits that a generated module calls, in order."""
    body = code[code.index("def call(") :]
    return [next(filter(None, match.groups())) for match in _CALL.finditer(body)]


def generated(fn, *inputs, options=None, **kwargs):
    """Compile and run ``fn``. Returns its result, each graph's calls and overlap's remarks."""
    torch.compiler.reset()
    options = {"on_error": "raise"} | (options or {})
    compiled = torch.compile(fn, backend="fxgraft", options=options, **kwargs)
    with fxgraft.record() as report:
        result, codes = run_and_get_code(compiled, *inputs)
    remarks = [remark for remark in report.remarks if remark.plugin == "overlap"]
    return result, [calls_in(code) for code in codes], remarks


def synthetic(shape, size):
    """A graph of about ``size`` nodes, built directly since tracing one would take minutes.

    "layers" is a chain of gathers and matmuls, "fan" is independent branches that each end in an
    all-reduce, and "run" is one pointwise chain beside a single gather.
    """
    aten, c10d = torch.ops.aten, torch.ops._c10d_functional
    graph, mode = torch.fx.Graph(), FakeTensorMode()

    def add(target, *args, rows=512):
        node = graph.placeholder(target) if not args else graph.call_function(target, args)
        with mode:
            node.meta["val"] = torch.empty(rows, 512)
        return node

    def gather():
        start = add(c10d.all_gather_into_tensor.default, shard, 2, "slow")
        return add(c10d.wait_tensor.default, start)

    h, shard = add("h"), add("shard", rows=256)
    results = []
    for _ in range(size // {"layers": 5, "fan": 6, "run": 2}[shape]):
        if shape == "layers":
            h = add(aten.sin.default, add(aten.relu.default, add(aten.mm.default, h, gather())))
        elif shape == "fan":
            part = add(aten.cos.default, add(aten.sin.default, add(aten.mm.default, h, h)))
            total = add(c10d.wait_tensor.default, add(c10d.all_reduce.default, part, "sum", "slow"))
            results.append(add(aten.mm.default, total, h))
        else:
            h = add(aten.cos.default, add(aten.sin.default, h))
    graph.output((*results, add(aten.mm.default, h, gather())))
    return torch.fx.GraphModule(torch.nn.Module(), graph)
