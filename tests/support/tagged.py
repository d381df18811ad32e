"""Builds whole-step graphs by hand, with the marks that torch's tracer would leave."""

import contextlib

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from fxgraft.testing import Host

aten = torch.ops.aten


@contextlib.contextmanager
def marked(**meta):
    """While ``make_fx`` traces, put this metadata on the nodes made in the block."""
    mode = get_proxy_mode()
    start = len(mode.tracer.graph.nodes) if mode else 0
    yield
    for node in list(mode.tracer.graph.nodes)[start:] if mode else ():
        node.meta.update(meta)


def tagged(checkpoint=0, policy=CheckpointPolicy.PREFER_RECOMPUTE):
    return marked(recompute=policy, ac_graph_id=checkpoint)


def backward():
    return marked(autograd_backward=True)


def long_step(size, per_checkpoint=10):
    """About ``size`` nodes: a checkpointed chain, and a backward that reads every link."""
    graph = Graph()
    with FakeTensorMode():
        example = torch.empty(4)

    def call(op, *args, **meta):
        node = graph.call_function(op, args)
        node.meta.update(meta, val=example)
        return node

    x = graph.placeholder("x")
    x.meta["val"] = example
    chain = [x]
    for index in range(size // 2):
        tags = {"recompute": CheckpointPolicy.PREFER_RECOMPUTE}
        chain.append(call(aten.sin.default, chain[-1], ac_graph_id=index // per_checkpoint, **tags))
    gradient = x
    for link in reversed(chain[1:]):
        gradient = call(aten.add.Tensor, gradient, link, autograd_backward=True)
    graph.output((gradient,))
    return GraphModule(torch.nn.Module(), graph)


def remat(gm, *plugins, stage="joint", phase="inference", **options):
    """Run one stage of the remat plugin on ``gm``, and return the remarks."""
    return Host("remat", *plugins, options=options).run(gm, stage, phase)


def names(gm):
    return [node.name for node in gm.graph.nodes if node.op == "call_function"]


def copies(gm):
    return [name for name in names(gm) if "_recomputed" in name]


def inputs_of(gm, name):
    node = next(node for node in gm.graph.nodes if node.name == name)
    return [source.name for source in node.all_input_nodes]
