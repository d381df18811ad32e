"""What a wrapper calls when a value is not as it was traced. ``python -O`` removes none of it."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, NoReturn

import torch

from fxgraft.wrappers import wait

_WHO = "fxgraft plugin 'subclass'"
_RECOMPILE = "Compile the function again for these inputs, and do not skip Dynamo's guards."


def wrong_type(value: Any, expected: type, where: str) -> NoReturn:
    raise TypeError(
        f"{_WHO}: {where} is a {type(value).__qualname__}, but the graph was compiled for "
        f"exactly a {expected.__qualname__}. {_RECOMPILE}"
    )


def plain_tensor(value: Any, where: str) -> Any:
    """For a part whose type is not exactly ``Tensor``. It will do if a kernel can read its data."""
    if type(value) is torch.nn.Parameter:
        return value
    value = wait(value)
    if not isinstance(value, torch.Tensor) or hasattr(type(value), "__tensor_flatten__"):
        raise TypeError(
            f"{_WHO}: {where} is a {type(value).__qualname__}, but the graph was compiled for "
            f"a plain Tensor. {_RECOMPILE}"
        )
    return value


def too_few_inputs(args: Sized, expected: int) -> NoReturn:
    raise TypeError(f"{_WHO}: the graph takes {expected} inputs, but got {len(args)}. {_RECOMPILE}")


def wrong_count(outs: Sized, expected: int) -> NoReturn:
    raise RuntimeError(
        f"{_WHO}: the graph returned too {'many' if len(outs) > expected else 'few'} outputs: "
        f"{len(outs)} flat values, where the traced layout has {expected}. If a dynamic size was "
        "specialised during the compile, mark it with torch._dynamo.mark_static."
    )
