"""The subclass wrappers as simple loops over the layouts: the oracle for generated ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fxgraft.wrappers import Frozen, Layout, Plain, Spec, Subclass, wait

__all__ = ["reference_flatten", "reference_rebuild", "reference_wrapper"]


def reference_flatten(layout: Layout, value: Any, flat: list[Any]) -> None:
    """Append to ``flat`` the values that ``value`` stands for."""
    if isinstance(layout, Frozen):
        flat.append(None)
    elif isinstance(layout, Subclass):
        if type(value) is not layout.type:
            raise TypeError(f"expected a {layout.type.__name__}, not a {type(value).__name__}")
        if layout.flatten is None:
            for name, part in layout.parts.items():
                reference_flatten(part, getattr(value, name), flat)
            _add_extents(layout, value, flat)
        else:
            pieces = iter(layout.flatten(value))
            for part in layout.parts.values():
                reference_flatten(part, next(pieces), flat)
            flat += pieces
    elif isinstance(layout, Plain):
        flat.append(wait(value) if layout.wait else value)
        _add_extents(layout, value, flat)
    else:
        flat.append(value)


def _add_extents(layout: Plain | Subclass, value: Any, flat: list[Any]) -> None:
    for dim in layout.symbolic_sizes:
        flat.append(value.size(dim))
    for dim in layout.symbolic_strides:
        flat.append(value.stride(dim))


def reference_rebuild(layout: Layout, values: Iterator[Any]) -> Any:
    """Take the flat values of one ``layout`` from ``values``, and return what they stand for."""
    if isinstance(layout, Subclass):
        parts = {name: reference_rebuild(part, values) for name, part in layout.parts.items()}
        size = tuple(next(values) if n is None else n for n in layout.size)
        stride = tuple(next(values) if n is None else n for n in layout.stride)
        if layout.rebuild is not None:
            return layout.rebuild(*parts.values(), size, stride)
        return layout.type.__tensor_unflatten__(parts, layout.metadata, size, stride)  # type: ignore[attr-defined]
    value = next(values)
    for _ in range(layout.width - 1):
        next(values)
    return value


def reference_wrapper(
    spec: Spec, compiled_fn: Callable[[list[Any]], Sequence[Any]] | None = None
) -> Callable[[Any], Any]:
    """The function that a "forward", "unwrap" or "wrap" spec asks for."""

    def wrap(outs: Sequence[Any]) -> tuple[Any, ...]:
        values = iter(outs)
        return (*[reference_rebuild(layout, values) for layout in spec.outputs], *values)

    def forward(args: list[Any]) -> tuple[Any, ...]:
        assert compiled_fn is not None
        flat: list[Any] = []
        for layout, value in zip(spec.inputs, args):
            reference_flatten(layout, value, flat)
        flat += args[len(spec.inputs) :]
        args.clear()
        return wrap(compiled_fn(flat))

    wrappers: dict[str, Callable[[Any], Any]] = {"forward": forward, "unwrap": list, "wrap": wrap}
    return wrappers[spec.kind]
