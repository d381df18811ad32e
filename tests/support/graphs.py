"""Runs the host on graphs, with no C++ compiler."""

import types

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import fxgraft
from fxgraft.host.context import Site
from fxgraft.host.host import Host
from fxgraft.host.pipeline import Pipeline


def plugin(name, *passes, **members):
    """A plugin with these passes. Callable members become hooks."""
    members = {
        key: fxgraft.hookimpl(value) if callable(value) else value for key, value in members.items()
    }
    if passes:
        members["graph_passes"] = fxgraft.hookimpl(lambda: passes)
    return types.SimpleNamespace(fxgraft_name=name, **members)


def trace(fn, *inputs, mode="fake"):
    return make_fx(fn, tracing_mode=mode)(*inputs)


def run_stage(gm, *plugins, stage="post_grad", phase="inference", **options):
    """Run one stage of these plugins alone on ``gm``, and return the remarks."""
    host = Host({"only": [], "plugins": plugins} | options)
    Pipeline(host).run(Site(stage, phase), gm)
    return host.journal.remarks


def retarget(old, new):
    """A pass body that swaps one op for another."""

    def run(gm, ctx):
        nodes = gm.graph.find_nodes(op="call_function", target=old)
        for node in nodes:
            node.target = new
        return bool(nodes)

    return run


def compile_joint(fn, options, **kwargs):
    """``torch.compile`` with the real joint stage and partitioner, and no code generation."""

    def backend(gm, inputs):
        pipeline = Pipeline(Host(options))

        def partition(joint, joint_inputs, **partition_kwargs):
            pipeline.run(Site("joint", "joint"), joint)
            return min_cut_rematerialization_partition(joint, joint_inputs, **partition_kwargs)

        def inference(graph, _):
            pipeline.run(Site("joint", "inference"), graph)
            return boxed(graph, _)

        def boxed(graph, _):
            def run(args):
                return torch.fx.Interpreter(graph).boxed_run(args)

            run._boxed_call = True
            return run

        return aot_module_simplified(
            gm,
            inputs,
            fw_compiler=boxed,
            bw_compiler=boxed,
            inference_compiler=inference,
            partition_fn=partition,
            decompositions=select_decomp_table(),
            keep_inference_input_mutations=True,
        )

    return torch.compile(fn, backend=backend, **kwargs)
