"""Writes the code that counts a graph's flat results, ``outs``, and rebuilds subclasses of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from fxgraft.wrappers import Opaque, Plain, Subclass
from fxgraft_subclass import checks
from fxgraft_subclass.writer import Writer, as_tuple, literal, with_slices


def write_return(
    writer: Writer, layouts: Sequence[Plain | Subclass], saved: int, *, gradients: bool = False
) -> None:
    count = sum(layout.width for layout in layouts) + saved
    writer.line(f"if len(outs) != {count}: {writer.constant(checks.wrong_count)}(outs, {count})")
    items: list[str | int] = []
    start = 0
    for layout in layouts:
        if isinstance(layout, Plain):
            items.append(start)
        else:
            expression = _rebuild(writer, layout, start)
            absent = " and ".join(f"outs[{at}] is None" for at in _tensors(layout, start))
            if gradients and absent:
                expression = f"None if {absent} else {expression}"
            items.append(writer.assign("y", expression))
        start += layout.width
    items += range(start, count)
    if items == list(range(count)):
        writer.line("return tuple(outs)")
    else:
        writer.line(f"return {as_tuple(list(with_slices('outs', items)))}")


def _rebuild(writer: Writer, layout: Subclass, start: int) -> str:
    """An expression for the subclass whose flat values begin at ``start``."""
    parts, model = {}, ""
    for name, part in layout.parts.items():
        value = _rebuild(writer, part, start) if isinstance(part, Subclass) else f"outs[{start}]"
        if layout.same_stride and not model and not isinstance(part, Opaque):
            model = value
            if isinstance(part, Subclass):  # it must be built only once
                model = writer.fresh("y")
                value = f"({model} := {value})"
        parts[name] = value
        start += part.width

    positions = iter(range(start, start + layout.width))
    sizes, strides = (
        as_tuple([f"outs[{next(positions)}]" if n is None else str(n) for n in extent])
        for extent in (layout.size, layout.stride)
    )
    # A subclass sees a torch.Size while it is traced, and may use it as one.
    if layout.symbolic_sizes:
        size = f"{writer.constant(torch.Size)}({sizes})"
    else:
        size = writer.constant(torch.Size(layout.size), "size")  # type: ignore[arg-type]
    # Inductor may lay a result out differently from how it was traced.
    stride = f"{model}.stride()" if model else strides

    if layout.rebuild is not None:
        return f"{writer.constant(layout.rebuild)}({', '.join([*parts.values(), size, stride])})"
    unflatten = writer.constant(layout.type.__tensor_unflatten__, "unflatten")  # type: ignore[attr-defined]
    by_name = ", ".join(f"{literal(name)}: {value}" for name, value in parts.items())
    metadata = "None" if layout.metadata is None else writer.constant(layout.metadata, "metadata")
    return f"{unflatten}({{{by_name}}}, {metadata}, {size}, {stride})"


def _tensors(layout: Subclass, start: int) -> Iterator[int]:
    """The flat positions of the plain tensors in ``layout``."""
    for part in layout.parts.values():
        if isinstance(part, Subclass):
            yield from _tensors(part, start)
        elif isinstance(part, Plain):
            yield start
        start += part.width
