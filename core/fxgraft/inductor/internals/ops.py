"""The classes of ops, and what torch has on record about an op."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch.fx.node import _side_effectful_functions


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def returns_alias(target: Any) -> bool:
    """Whether it has a schema, which says that a result shares memory with an argument."""
    schema = getattr(target, "_schema", None)
    return schema is not None and any(result.alias_info for result in schema.returns)


def is_marked_impure(op: OpOverload) -> bool:
    """Whether FX has been told to keep its calls, even those whose results are unused."""
    return op in _side_effectful_functions


def is_bound_op(function: Any, name: str) -> bool:
    """Whether it is the function ``torch.<name>`` that torch generates for an ATen op."""
    return getattr(torch._C._VariableFunctions, name, None) is function
