"""What saving a graph and making it again need of torch's insides."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxgraft.graph.sizes import known_symbols

_COMPILER = (
    "torch._inductor.compile_fx",
    "torch._inductor.fx_passes.control_dependencies",
    "torch._inductor.inductor_prims",
    "fxgraft.inductor.copies",
    "fxgraft.inductor.fences",
    "fxgraft.inductor.gradients",
    "fxgraft.inductor.observers",
)


def cache_folder() -> Path:
    """Where Inductor keeps its caches. Unlike torch's own function, this creates nothing."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()).absolute()


def defining_module(op: Any) -> str | None:
    """The module that made this op with ``torch.library.custom_op``."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    return getattr(getattr(definition, "_init_fn", None), "__module__", None)


def load_compiler() -> None:
    """Import what a compile would have, so that the ops and classes of its graphs exist."""
    for module in _COMPILER:
        importlib.import_module(module)


def higher_order_op(name: str) -> Any:
    return torch._ops._higher_order_ops[name]


def symbol_hints(value: Any) -> dict[str, Any]:
    """The example's value for each symbol in a symbolic number; None where data decides it."""
    hints = known_symbols(value.node.shape_env)
    symbols = [symbol for symbol in value.node.expr.free_symbols if symbol.is_integer]
    return {str(symbol): int(hints[symbol]) if symbol in hints else None for symbol in symbols}


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)


def new_symbol(mode: Any, name: str, hint: int | None) -> Any:
    from torch._dynamo.source import LocalSource

    shapes, source = mode.shape_env, LocalSource(name)
    if hint is None:
        with shapes.ignore_fresh_unbacked_symbols():
            size = shapes.create_unbacked_symint()
        torch._check(size >= 0)
        return size
    create = shapes.create_symbol if hint > 1 else shapes.create_unspecified_symbol
    return shapes.create_symintnode(
        create(hint, source, DimDynamic.DYNAMIC), hint=hint, source=source
    )
