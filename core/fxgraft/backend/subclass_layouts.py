"""Translates AOTAutograd's private description of tensor subclasses into ``fxgraft.wrappers``.

It reads what torch 2.11 and later provide. Anything else raises ``Unknown``: to guess at a calling
convention would hand a kernel the wrong arguments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd import schemas
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxgraft.wrappers import Frozen, Opaque, Plain, Spec, Subclass

_OPAQUE = getattr(schemas, "OpaqueMeta", None)  # not in torch 2.11
_SYMBOLS = "fxgraft_symbols"
_KNOWN_FIELDS = {
    # A tensor
    "unwrapped_idx",
    "memory_format",
    "size_symbol_placeholders",
    "stride_symbol_placeholders",
    # A subclass
    "flat_tensor_start_idx",
    "arg_count",
    "included_subclass_symints",
    "attrs",
    "outer_size",
    "outer_stride",
    "meta",
    "original_subclass",
    "original_subclass_type",
    "outer_size_from_attr",
    "outer_stride_from_attr",
    _SYMBOLS,
}

Path = tuple[int | str, ...]
"""The position of an input, then the attribute names that lead to a part of it."""


class Unknown(Exception):
    """torch describes a layout in a way that this release of fxgraft cannot read."""


def collectives(metadata: Any) -> set[Path]:
    """Where the inputs held async collectives when they were traced."""
    if hasattr(metadata, "act_input_paths"):  # from torch 2.14
        return {(index, *names) for index, names in metadata.act_input_paths or ()}
    return {(index,) for index in getattr(metadata, "act_input_indices", None) or ()}


def forward_spec(metadata: Any, saved: int | None) -> Spec:
    """``metadata`` is a ``ViewAndMutationMeta``; ``saved`` is None for inference."""
    waits, frozen = collectives(metadata), _frozen_inputs()
    inputs = []
    for index, meta in enumerate(metadata.subclass_inp_meta):
        layout = _outermost(meta, (index,), waits)
        # A frozen plain input arrives as None already.
        inputs.append(Frozen() if index in frozen and isinstance(layout, Subclass) else layout)
    if waits:
        raise Unknown(f"an async collective at {min(waits, key=str)}, where there is no tensor")
    # The new offset of functionalized RNG lies between the outputs and the saved values.
    saved = (saved or 0) + (metadata.num_outputs_rng_offset or 0)
    return Spec("forward", tuple(inputs), _outputs(metadata.subclass_fw_graph_out_meta), saved)


def gradient_spec(metas: Sequence[Any]) -> Spec:
    return Spec("wrap", outputs=_outputs(metas))


def _frozen_inputs() -> set[int]:
    """Freezing blanks the parameters that it has folded, in the tracing context's list."""
    parameters = getattr(TracingContext.try_get(), "params_flat", None) or ()
    return {index for index, parameter in enumerate(parameters) if parameter is None}


def _outputs(metas: Sequence[Any]) -> tuple[Plain | Subclass, ...]:
    layouts, position = [], 0
    for meta in metas:
        layout = _outermost(meta, (), set())
        start = meta.unwrapped_idx if isinstance(layout, Plain) else meta.flat_tensor_start_idx
        if start != position:
            raise Unknown(f"an output at flat position {start}, where {position} comes next")
        layouts.append(layout)
        position += layout.width
    return tuple(layouts)


def _outermost(meta: Any, path: Path, waits: set[Path]) -> Plain | Subclass:
    layout = _layout(meta, path, waits)
    if isinstance(layout, Opaque) or (isinstance(layout, Plain) and layout.width > 1):
        raise Unknown(f"{meta!r} outside a subclass")
    return layout


def _layout(meta: Any, path: Path, waits: set[Path]) -> Plain | Opaque | Subclass:
    """Takes the paths that it finds out of ``waits``."""
    kind = type(meta)
    if kind not in (schemas.PlainTensorMeta, schemas.SubclassCreationMeta, _OPAQUE):
        raise Unknown(f"a {kind.__name__}")
    _check_fields(meta)
    if kind is _OPAQUE:
        return Opaque()
    layout: Plain | Subclass
    if kind is schemas.PlainTensorMeta:
        layout = Plain(
            symbolic_sizes=_marked(getattr(meta, "size_symbol_placeholders", ())),
            symbolic_strides=_marked(getattr(meta, "stride_symbol_placeholders", ())),
            wait=path in waits,
        )
        waits.discard(path)
    else:
        layout = Subclass(
            # The example tensor gives way to its type before the entry is cached.
            type=meta.original_subclass_type or type(meta.original_subclass),
            parts={name: _layout(part, (*path, name), waits) for name, part in meta.attrs.items()},
            size=tuple(map(_dimension, meta.outer_size)),
            stride=tuple(map(_dimension, meta.outer_stride)),
            metadata=meta.meta,
            symbols=_symbols(meta),
            same_size=getattr(meta, "outer_size_from_attr", None) is not None,
            same_stride=getattr(meta, "outer_stride_from_attr", None) is not None,
        )
    if (counted := getattr(meta, "arg_count", layout.width)) != layout.width:
        raise Unknown(f"{counted} flat values where {layout.width} are accounted for")
    return layout


def _check_fields(meta: Any) -> None:
    """A field of a later release is harmless only while it has its default."""
    for name in sorted(vars(meta).keys() - _KNOWN_FIELDS):
        defaults = {field.name: _default(field) for field in dataclasses.fields(meta)}
        value, default = getattr(meta, name), defaults.get(name, dataclasses.MISSING)
        if type(value) is not type(default) or value != default:
            raise Unknown(f"the field {type(meta).__name__}.{name}")


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def _symbols(meta: Any) -> tuple[str, ...]:
    """Names for the symbolic sizes and strides, whose equality the graph's guards enforce.

    torch drops the symbols when it caches ``meta``, so the names are kept on it for a later hit.
    """
    values = [v for v in (*meta.outer_size, *meta.outer_stride) if _dimension(v) is None]
    # Equal unbacked sizes are asserted inside the graph, which must therefore be given each one.
    if values and not any(v is None or free_unbacked_symbols(v.node._expr) for v in values):
        setattr(meta, _SYMBOLS, tuple(str(value.node.expr) for value in values))
    return getattr(meta, _SYMBOLS, ())


def _marked(flags: Iterable[bool]) -> tuple[int, ...]:
    return tuple(dim for dim, flag in enumerate(flags) if flag)


def _dimension(value: Any) -> int | None:
    """A fresh compile has SymInts here; a cache entry has None and -1 in their place."""
    if isinstance(value, torch.SymInt):
        return -1 if value.node.is_nested_int() else None
    if value is not None and type(value) is not int:
        raise Unknown(f"a size or stride that is a {type(value).__name__}")
    return value
