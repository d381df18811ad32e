"""A compiled function that spares zeros, in the form that ``aot_compile`` can save and load."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundled
from torch._dynamo.aot_compile_types import SerializableCallable

from fxgraft.inductor.gradients import spare_zeros


class Serializable(SerializableCallable):
    """Saved functions name this class, so it must stay where it is."""

    def __init__(self, compiled: Callable[..., Any], spared: Sequence[int]) -> None:
        self._compiled, self._spared = compiled, spared
        self._run = spare_zeros(compiled, spared)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Serializable) -> bytes:
        return pickle.dumps(
            (Bundled.serialize_compile_artifacts(Bundled(fn._compiled)), fn._spared)
        )

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Serializable:
        bundle, spared = pickle.loads(data)
        return cls(Bundled.deserialize_compile_artifacts(bundle), spared)
