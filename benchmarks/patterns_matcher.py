"""Times fxgraft's matcher beside torch's: 200 patterns on graphs of growing size.

    python benchmarks/patterns_matcher.py [NODES ...]

Each pattern is a chain of three unary ops. The graph is a random chain of the same ten ops, with
no match ("scan") or with a match every hundred nodes ("rewrite"). fxgraft's time is that of the
whole step in the host: three sweeps, the snapshot, metadata, lint and the report. torch's is that
of ``PatternMatcherPass.apply`` and lint.
"""

import gc
import itertools
import random
import sys
import time
import types

import torch
from torch._inductor import pattern_matcher as peer
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule

import fxgraft
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline

aten = torch.ops.aten
NAMES = ("sin", "cos", "exp", "tanh", "abs", "neg", "erf", "atan", "asinh", "expm1")
OPS = [getattr(aten, name).default for name in NAMES]
CHAINS = random.Random(0).sample(list(itertools.product(OPS, repeat=3)), 200)
MODE = FakeTensorMode()


def build(size, with_matches):
    rng, known, ops = random.Random(1), set(CHAINS), []
    while len(ops) < size:
        plant = with_matches and len(ops) % 100 == 50
        more = list(rng.choice(CHAINS)) if plant else [rng.choice(OPS)]
        window = [*ops[-2:], *more]
        triples = [tuple(window[i : i + 3]) for i in range(len(window) - 2)]
        if sum(triple in known for triple in triples) == plant:
            ops += more
    graph = Graph()
    node = graph.placeholder("x")
    with MODE:
        values = [torch.empty(4, 8) for _ in range(2)]
    node.meta["val"] = values[0]
    for index, op in enumerate(ops):
        node = graph.call_function(op, (node,))
        node.meta["val"] = values[(index + 1) % 2]
    graph.output(node)
    return GraphModule({}, graph)


def nested(call, arg, chain):
    return call(chain[2], call(chain[1], call(chain[0], arg())))


def replacement(x):
    return torch.relu(x)


def ours(stage):
    rules = fxgraft.PatternSet()
    for index, chain in enumerate(CHAINS):
        pattern, example = nested(fxgraft.CallFunction, fxgraft.Arg, chain), None
        if stage == "pre_grad":
            pattern, example = (lambda x, c=chain: c[2](c[1](c[0](x)))), lambda: torch.empty(2)
        rules.replace(pattern, example=example, name=f"rule{index}")(replacement)
    hook = fxgraft.hookimpl(lambda node, ctx: rules.match(node, ctx))
    plugin = types.SimpleNamespace(fxgraft_name="bench", match_pattern=hook)

    def prepare(gm):
        host = Host({"only": [], "plugins": [plugin], "on_error": "raise"})
        pipeline = Pipeline(host)

        def run():
            pipeline.run(Site(stage, "inference"), gm)
            return sum(remark.data.get("matches", 0) for remark in host.journal.remarks)

        return run

    return prepare


def torchs():
    rules = peer.PatternMatcherPass()
    for chain in CHAINS:

        @peer.register_graph_pattern(nested(peer.CallFunction, peer.Arg, chain), pass_dict=rules)
        def handler(match, x):
            match.replace_by_example(replacement, [x])

    def prepare(gm):
        def run():
            with V.set_fake_mode(MODE), MODE:
                count = rules.apply(gm)
            gm.graph.lint()
            return count

        return run

    return prepare


def main(sizes):
    contestants = {"torch": torchs(), "structural": ours("post_grad"), "traced": ours("pre_grad")}
    for prepare in contestants.values():  # imports, and the first trace of each pattern
        prepare(build(200, True))()
    print("case     nodes  matches  contestant   seconds  us/node  of torch's")
    for size, with_matches in itertools.product(sizes, (False, True)):
        best, counts = dict.fromkeys(contestants, float("inf")), set()
        for _ in range(3 if size <= 10_000 else 1):
            for name, prepare in contestants.items():
                run = prepare(build(size, with_matches))
                gc.collect()
                start = time.perf_counter()
                counts.add(run())
                best[name] = min(best[name], time.perf_counter() - start)
        [count] = counts  # they all found the same sites
        for name, seconds in best.items():
            print(
                f"{'rewrite' if with_matches else 'scan':7} {size:6} {count:8}  {name:11} "
                f"{seconds:8.3f} {seconds / size * 1e6:8.1f} {seconds / best['torch']:11.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [10_000, 100_000])
