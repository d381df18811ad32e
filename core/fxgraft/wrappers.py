"""The question and the answer of ``codegen_wrapper``, in terms that no torch release changes.

A compiled graph takes and returns *flat* values. A layout says which flat values one input or
output stands for, and a ``Spec`` says which function is wanted for a list of layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from fxgraft.errors import PluginError, suggest
from fxgraft.inductor.internals.distributed import is_async

__all__ = ["Frozen", "Kind", "Layout", "Opaque", "Plain", "Source", "Spec", "Subclass", "wait"]

Kind = Literal["forward", "unwrap", "wrap", "flatten", "rebuild"]


@dataclass(frozen=True, kw_only=True)
class Plain:
    """A value that the graph takes as it is. Inside a subclass it is always a tensor.

    Flat, it is the value, then its size and then its stride in each dimension listed here.
    Dimensions are listed only inside a subclass, and only from torch 2.14.
    """

    symbolic_sizes: tuple[int, ...] = ()
    symbolic_strides: tuple[int, ...] = ()
    wait: bool = False
    """An async collective was traced here, so pass the input through ``wait()`` first."""

    @property
    def width(self) -> int:
        """The number of flat values."""
        return 1 + len(self.symbolic_sizes) + len(self.symbolic_strides)


@dataclass(frozen=True)
class Opaque:
    """A part of a subclass that is not a tensor, such as a device mesh. It is one flat value."""

    @property
    def width(self) -> int:
        return 1


@dataclass(frozen=True)
class Frozen:
    """An input that Inductor has turned into constants. It is one flat value: None."""

    @property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Subclass:
    """A tensor subclass. Flat, it is its parts in order, its symbolic sizes, then its strides."""

    type: type
    parts: Mapping[str, Plain | Opaque | Subclass]
    """By attribute name, as ``__tensor_flatten__`` gave them. A name may be any string."""
    size: tuple[int | None, ...]
    """None where it is symbolic, and -1 for the nested int of a jagged dimension."""
    stride: tuple[int | None, ...]
    metadata: Any = None
    """What ``__tensor_unflatten__`` takes as its second argument."""
    symbols: tuple[str, ...] = ()
    """A name for each symbolic size, then stride, or empty. Equal names have equal values."""
    same_size: bool = False
    """Every tensor among the parts is known to have the size of the whole."""
    same_stride: bool = False
    """Likewise for the stride. An output then takes the stride that its parts really have."""
    flatten: Callable[..., tuple[Any, ...]] | None = None
    """A plugin's answer to a "flatten" spec, compiled. Call it instead of reading attributes."""
    rebuild: Callable[..., Any] | None = None
    """A plugin's answer to a "rebuild" spec, compiled. It replaces ``__tensor_unflatten__``."""

    @cached_property
    def symbolic_sizes(self) -> tuple[int, ...]:
        return tuple(dim for dim, value in enumerate(self.size) if value is None)

    @cached_property
    def symbolic_strides(self) -> tuple[int, ...]:
        return tuple(dim for dim, value in enumerate(self.stride) if value is None)

    @cached_property
    def width(self) -> int:
        own = len(self.symbolic_sizes) + len(self.symbolic_strides)
        return sum(part.width for part in self.parts.values()) + own


Layout = Plain | Opaque | Frozen | Subclass


@dataclass(frozen=True, eq=False)
class Spec:
    """Asks for one function, whose name is ``kind``. Answer None to a kind that you do not know.

    ``forward(args)``
        Flattens the list ``args`` by ``inputs``, passing on any further arguments, and clears it.
        Calls the global ``compiled_fn`` with the flat list. Returns a tuple: the results rebuilt
        by ``outputs``, then the last ``saved`` results as they are.
    ``unwrap(args)``
        Returns the values that the forward saved for the backward as a list. They are flat.
    ``wrap(outs)``
        Returns the backward's flat results as a tuple of gradients, rebuilt by ``outputs``.
    ``flatten(tensor)``
        Returns a tuple for one ``subclass``: its parts, its symbolic sizes, then its strides.
    ``rebuild(*parts, size, stride)``
        Returns one ``subclass``. All the arguments are passed by position.

    The last two cover one level. A nested part goes out, or comes in, as a subclass.
    """

    kind: Kind
    inputs: tuple[Plain | Frozen | Subclass, ...] = ()
    outputs: tuple[Plain | Subclass, ...] = ()
    saved: int = 0

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise PluginError(f"unknown kind {self.kind!r}. {suggest(self.kind, get_args(Kind))}")

    @property
    def subclass(self) -> Subclass | None:
        """The layout that a "flatten" or a "rebuild" is about; None for the other kinds."""
        layouts = {"flatten": self.inputs, "rebuild": self.outputs}.get(self.kind, ())
        return next((layout for layout in layouts if isinstance(layout, Subclass)), None)


@dataclass(frozen=True)
class Source:
    """The answer: Python text that defines the function, and the globals that the text names."""

    text: str
    globals: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.globals, Mapping):
            raise PluginError("Source takes a string of Python and a dict of its globals")


def wait(value: Any) -> Any:
    """The result of an async collective, once it has arrived. Any other value is returned as is."""
    return value.trigger_wait() if is_async(value) else value
