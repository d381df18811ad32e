"""What the backend must know of whoever called it: Dynamo, DDP's splitter or a precompile."""

from __future__ import annotations

import weakref

import torch
import torch.distributed as dist
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as functorch_config
from torch.fx import GraphModule

from fxgraft.graph import is_call

WHEN_SAVING = "a saved function holds only the graph"
"""Why nothing may wrap the compiled function then."""
_rebuilt = weakref.WeakSet[torch.nn.Module]()


def already_warned() -> set[str]:
    """One set for all the graphs of a ``torch.compile`` call, kept on Dynamo's wrapper of us."""
    try:
        wrapper = InstructionTranslator.current_tx().output.compiler_fn
        return vars(wrapper).setdefault("_fxgraft_warned", set())
    except (AttributeError, TypeError):
        return set()


def is_part_of_a_function(gm: GraphModule) -> bool:
    """Whether a graph break or DDP's splitter has cut this graph from others."""
    if getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False):
        return True
    try:
        return InstructionTranslator.current_tx().f_code.co_name.startswith("torch_dynamo_resume")
    except AttributeError:
        return False


def is_recompile() -> bool:
    """Whether Dynamo has captured this code before, as for other sizes."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return bool(compile_id and compile_id.frame_compile_id)


def is_saving() -> bool:
    """Whether the compiled function will be saved, by ``aot_compile`` or a precompile."""
    return functorch_config.bundled_autograd_cache or torch._dynamo.config.caching_precompile


def is_rehearsal() -> bool:
    """Whether this call has fake tensors, as the one has that DDP's splitter makes to compile."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def new_buckets() -> int:
    """The bytes of DDP's buckets, the first time that this is asked after it has rebuilt them."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is None or not ddp._has_rebuilt_buckets or ddp in _rebuilt:
        return 0
    _rebuilt.add(ddp)
    return sum(weight.nbytes for weight in ddp.parameters() if weight.requires_grad)


def is_split_by_ddp() -> bool:
    return getattr(torch._guards.TracingContext.try_get(), "ddp_optimizer_ctx", None) is not None


def fixed_outputs(gm: GraphModule) -> str | None:
    """Why this graph must return what it does, and not stand-ins that only Dynamo's callers get."""
    if is_saving():
        return WHEN_SAVING
    if is_split_by_ddp():
        whole = InstructionTranslator.current_tx().output.graph
        last = next(filter(is_call, reversed(whole.nodes)))
        value = last.meta.get("example_value")
        if not any(
            n.target == last.target and n.meta.get("example_value") is value for n in gm.graph.nodes
        ):
            return "DDP passes them straight to the next piece of the graph"
    return None
