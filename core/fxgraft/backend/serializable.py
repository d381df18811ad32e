"""A compiled function with its wrappers, in the form that ``aot_compile`` can save and load."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundled
from torch._dynamo.aot_compile_types import SerializableCallable

from fxgraft.backend.wrapping import wrap
from fxgraft.host.state import State


class Serializable(SerializableCallable):
    """Saved functions name this class, so it must stay where it is."""

    def __init__(self, compiled: Callable[..., Any], state: State) -> None:
        self._compiled, self._state = compiled, dataclasses.replace(state, timelines={})
        self._run = wrap(compiled, state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Serializable) -> bytes:
        return pickle.dumps((Bundled.serialize_compile_artifacts(Bundled(fn._compiled)), fn._state))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Serializable:
        bundle, state = pickle.loads(data)
        return cls(Bundled.deserialize_compile_artifacts(bundle), state)
