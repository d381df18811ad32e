"""Finds the tensors that exist now. It walks all of Python's objects, so it is done seldom."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage


def tensors() -> list[Tensor]:
    """With their gradients, which Python may never have seen."""
    gc.collect()
    found = [item for item in gc.get_objects() if issubclass(type(item), Tensor)]
    return list({id(t): t for t in (*found, *gradients(found))}.values())


def gradients(owners: Iterable[Tensor]) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        return [t.grad for t in owners if _is_real(t) and t.is_leaf and t.grad is not None]


def with_history(found: Iterable[Tensor]) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        return [t for t in found if _is_real(t) and not t.is_leaf]


def storages(found: Iterable[Tensor], device: torch.device) -> list[UntypedStorage]:
    """Each once. A subclass has none, since the tensors inside it are found by themselves."""
    with torch._C.DisableTorchFunction():
        plain = (t for t in found if _has_memory(t) and t.device == device)
        return list({id(s): s for s in map(Tensor.untyped_storage, plain)}.values())


def saved_before(values: Iterable[Any]) -> Iterator[Tensor]:
    """Those of ``values`` that have a history, and all that autograd has saved in it.

    During a backward, so is what the nodes that have yet to run have saved.
    """
    made = [x for x in values if isinstance(x, Tensor) and x.grad_fn is not None]
    yield from made
    pending, seen = [torch._C._current_autograd_node(), *(x.grad_fn for x in made)], set[Any]()
    for node in pending:
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
            try:
                held = getattr(node, name)
                data = [saved.data for saved in (held if isinstance(held, tuple) else [held])]
            except (RuntimeError, AttributeError):  # its backward has run
                continue
            yield from (tensor for tensor in data if isinstance(tensor, Tensor))


def twins(weights: Sequence[Tensor]) -> int:
    """How many sets of parameters have the shapes of these, as each layer of a model has one."""
    own = Counter(tuple(weight.shape) for weight in weights)
    parameters = (t for t in tensors() if _is_real(t) and isinstance(t, torch.nn.Parameter))
    with torch._C.DisableTorchFunction():
        found = Counter(tuple(t.shape) for t in parameters if not t.is_nested)
    return min((found[shape] // count for shape, count in own.items()), default=1)


def _is_real(tensor: Tensor) -> bool:
    return not type(tensor).__module__.startswith(("torch._subclasses", "fxgraft"))


def _has_memory(tensor: Tensor) -> bool:
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_wrapper = is_wrapper or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not is_wrapper and tensor.layout == torch.strided and torch._C._has_storage(tensor)
