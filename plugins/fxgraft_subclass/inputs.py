"""Writes the code that checks a wrapper's inputs and flattens them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from fxgraft.wrappers import Frozen, Opaque, Plain, Subclass, wait
from fxgraft_subclass import checks
from fxgraft_subclass.writer import Writer, attribute, literal, with_slices

Extent = dict[int, Hashable]
"""The symbol of each dimension of a size or a stride. Tensors known to agree share one dict."""


def write_flatten_inputs(writer: Writer, layouts: Sequence[Plain | Frozen | Subclass]) -> None:
    """Write ``flatten_inputs(args)``, which empties ``args`` and returns the flat list."""
    count, flattener = len(layouts), _Flattener(writer)
    writer.define("flatten_inputs(args)")
    writer.line(f"if len(args) < {count}: {writer.constant(checks.too_few_inputs)}(args, {count})")
    items: list[str | int] = []
    for index, layout in enumerate(layouts):
        if isinstance(layout, Frozen):
            items.append("None")
        elif isinstance(layout, Plain):
            items.append(f"{writer.constant(wait)}(args[{index}])" if layout.wait else index)
        else:
            writer.line(f"x = args[{index}]")
            items += flattener.subclass(layout, "x", f"input {index}", {}, {})
    writer.line(f"flat = [{', '.join([*with_slices('args', items), f'*args[{count}:]'])}]")
    writer.line("args.clear()")
    writer.line("return flat")


class _Flattener:
    """Each method checks the variable ``value``, and returns a variable for each flat value."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._variables: dict[Hashable, str] = {}

    def subclass(
        self, layout: Subclass, value: str, where: str, size: Extent, stride: Extent
    ) -> list[str]:
        writer = self._writer
        expected = writer.constant(layout.type)
        writer.line(
            f"if type({value}) is not {expected}: "
            f"{writer.constant(checks.wrong_type)}({value}, {expected}, {literal(where)})"
        )
        slots = [(size, dim) for dim in layout.symbolic_sizes]
        slots += [(stride, dim) for dim in layout.symbolic_strides]
        for (extent, dim), symbol in zip(slots, layout.symbols):
            extent.setdefault(dim, symbol)

        own: list[str] = []
        if layout.flatten is None:
            parts = [writer.assign("x", attribute(value, name)) for name in layout.parts]
        else:
            parts, own = (
                [writer.fresh("x") for _ in layout.parts],
                [writer.fresh("n") for _ in slots],
            )
            writer.line(f"[{', '.join(parts + own)}] = {writer.constant(layout.flatten)}({value})")
        flat = []
        for variable, (name, part) in zip(parts, layout.parts.items()):
            extents = (size if layout.same_size else {}, stride if layout.same_stride else {})
            if isinstance(part, Opaque):
                flat.append(variable)
            elif isinstance(part, Plain):
                flat += self._tensor(part, variable, f"{where}.{name}", *extents)
            else:
                flat += self.subclass(part, variable, f"{where}.{name}", *extents)
        if layout.flatten is None:
            own += self._read(f"{value}.size()", size, layout.symbolic_sizes)
            own += self._read(f"{value}.stride()", stride, layout.symbolic_strides)
        return flat + own

    def _tensor(
        self, layout: Plain, value: str, where: str, size: Extent, stride: Extent
    ) -> list[str]:
        # The slow branch also waits, since an async collective is not exactly a Tensor.
        self._writer.line(
            f"if type({value}) is not {self._writer.constant(torch.Tensor)}: "
            f"{value} = {self._writer.constant(checks.plain_tensor)}({value}, {literal(where)})"
        )
        return [
            value,
            *self._read(f"{value}.shape", size, layout.symbolic_sizes),
            *self._read(f"{value}.stride()", stride, layout.symbolic_strides),
        ]

    def _read(self, expression: str, extent: Extent, dims: Sequence[int]) -> list[str]:
        """Asking a tensor costs more than all else here, so each symbol is read only once."""
        whole = ""
        for dim in dims:
            if (symbol := extent.setdefault(dim, object())) not in self._variables:
                whole = whole or self._writer.assign("dims", expression)
                self._variables[symbol] = self._writer.assign("n", f"{whole}[{dim}]")
        return [self._variables[extent[dim]] for dim in dims]
