"""The backend with its last step left out: every stage runs, and the graphs are interpreted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Interpreter
from torch.utils import _pytree as pytree

from fxgraft.backend import captured, seams
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.compiling import Compile
from fxgraft.backend.config import config_patches
from fxgraft.graph.calls import is_lowering
from fxgraft.inductor.eager import SEEDED_DRAWS, compile_lowering, inside_compile
from fxgraft.inductor.fake_kernels import broken_promise


class DryRun(Compile):
    """One compile with no cache and no generated code.

    Inductor's own post-grad patterns make nodes that only it can run. So they stay on only if the
    result is ``not runnable``, and then the backward is compiled at once.
    """

    def __init__(self, host: StandardHost, gm: GraphModule, *, runnable: bool) -> None:
        super().__init__(host, gm, seams.probe(seams.OF_EVERY_COMPILE))
        self._runnable = runnable
        self.on_call: Callable[[str, Sequence[Any]], None] = lambda phase, inputs: None

    def compile(self, inputs: Sequence[Any], mode: str | None = None) -> Callable[..., Any]:
        if self.host.verifier:
            self.host.verifier.capture(inputs)
        settings = {"enable_autograd_cache": False}
        if not self._runnable:
            settings["force_non_lazy_backward_lowering"] = True
        with functorch_config.patch(settings):  # type: ignore[attr-defined]
            try:
                return captured.run(self, inputs, config_patches(mode, self.host.options.inductor))
            except RestartAnalysis:
                self.host.journal.remarks.clear()  # the next capture makes them again
                raise

    def can_judge(self) -> bool:
        return False

    def _key(self, gm: GraphModule) -> None:
        return None

    def _generate(self, gm: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        phase = self._phase
        if any(node.op.startswith("call") for node in gm.graph.nodes):
            with torch.utils._python_dispatch._disable_current_modes():
                compile_fx.view_to_reshape(gm)
                with torch.no_grad():
                    mode = compile_fx.fake_tensor_prop(gm, inputs)
                compile_fx._recursive_record_original_output_strides(gm)
                patterns = config.pattern_matcher and not self._runnable
                with V.set_fake_mode(mode), config.patch(pattern_matcher=patterns):
                    compile_fx._recursive_post_grad_passes(gm, phase == "inference")

        def run(args: list[Any]) -> Any:
            self.on_call(phase, args)
            return interpret(gm, args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def interpret(gm: GraphModule, args: list[Any]) -> Any:
    """Run a graph from after autograd op by op. ``args`` is cleared, as Inductor clears it."""
    token = inside_compile.set(True)
    try:
        with torch.no_grad(), torch._C._DisableAutocast():
            return _Interpreter(gm).boxed_run(args)
    finally:
        inside_compile.reset(token)


class _Interpreter(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if getattr(target, "namespace", None) == "prims" and target._opname in SEEDED_DRAWS:
            return SEEDED_DRAWS[target._opname](*args, **kwargs)
        if not is_lowering(target):
            result = super().call_function(target, args, kwargs)
            if fault := broken_promise(target, args, kwargs, result):
                raise AssertionError(fault)  # as Inductor's generated code would
            # Inductor reads the updated tensors as the results of an in-place foreach op.
            is_foreach = result is None and getattr(target, "__name__", "").startswith("_foreach_")
            return args[0] if is_foreach else result
        tensors = list(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
        return compile_lowering(target, args, kwargs)(tensors)

    def fetch_attr(self, target: str) -> Any:
        member = super().fetch_attr(target)
        if isinstance(member, GraphModule):
            member.recompile()  # Inductor lowers a body from its graph, so its code may be stale
        return member


@contextlib.contextmanager
def fresh_capture() -> Iterator[None]:
    """Dynamo forgets earlier compiles, and traces through ``backward()`` and ``autograd.grad``."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        try:
            yield
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from error.inner_exception.__cause__


def op_overload(op: Any) -> Any:
    """The overload behind a ``custom_op`` or a packet that has only one; else ``op`` itself."""
    if isinstance(op, torch._ops.OpOverloadPacket) and op.overloads() == ["default"]:
        return op.default
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
