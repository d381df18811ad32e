"""Lets ``transformers.Trainer`` name fxgraft as its backend.

Trainer hands the name to accelerate, which checks it against a closed enum before torch, and so
fxgraft, ever sees it. torch calls ``install`` as it is imported, by entry point. When accelerate
is imported, if ever, the enum gains one member, and a model under that backend is compiled in
place. Nothing changes for any other backend. This module stands outside ``fxgraft`` so that it
costs other programs no imports. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to keep torch from loading it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__: list[str] = []

_NAME = "FXGRAFT"


def install() -> None:
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            _apply(patch, sys.modules[name])
        elif not any(isinstance(f, _Watcher) and f.name == name for f in sys.meta_path):
            sys.meta_path.insert(0, _Watcher(name))


class _Watcher:
    """An import hook for one module. It takes itself out once that has loaded."""

    def __init__(self, name: str) -> None:
        self.name, self._searching = name, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self.name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _apply(_PATCHES[self.name], module)

            loader.exec_module = exec_module
        return spec


def _apply(patch: Callable[[Any], None], module: ModuleType) -> None:
    # A release that is built differently must still import.
    with contextlib.suppress(AttributeError, TypeError):
        patch(module)


def _add_the_name(module: Any) -> None:
    backends = module.DynamoBackend
    if _NAME not in backends.__members__:
        member: Any = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        setattr(backends, _NAME, member)
        backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member
        backends._member_names_.append(_NAME)


def _keep_the_class(module: Any) -> None:
    """``torch.compile(model)`` hides the model's class, by which Trainer decides things.

    With label smoothing, for one, it shifts the labels only for a class that it knows as causal.
    """
    for name in ("prepare_model", "_prepare_fsdp2"):  # the two that call torch.compile
        setattr(module.Accelerator, name, _in_place(getattr(module.Accelerator, name)))


def _in_place(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def prepare_in_place(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        dynamo = accelerator.state.dynamo_plugin
        backend = dynamo.backend
        if backend != _NAME or not _suits(dynamo, (*args, *kwargs.values())):
            return prepare(accelerator, *args, **kwargs)
        dynamo.backend = type(backend).NO
        try:
            prepared = prepare(accelerator, *args, **kwargs)
        finally:
            dynamo.backend = backend
        for model in _models(prepared if isinstance(prepared, tuple) else (prepared,)):
            if model._compiled_call_impl is None:
                model.compile(**dynamo.to_kwargs())
        return prepared

    return prepare_in_place


def _suits(dynamo: Any, given: tuple[Any, ...]) -> bool:
    """Regional compilation keeps the class already. In place, Dynamo skips a forward of torch's.

    Those include the forward of a model that the user has passed through ``torch.compile``.
    """
    owners = (type(model).forward.__module__ for model in _models(given))
    is_regional = getattr(dynamo, "use_regional_compilation", False)
    return not is_regional and not any(owner.startswith("torch.") for owner in owners)


def _models(items: tuple[Any, ...]) -> list[Any]:
    return [item for item in items if isinstance(item, sys.modules["torch"].nn.Module)]


_PATCHES = {
    "accelerate.utils.dataclasses": _add_the_name,
    "accelerate.accelerator": _keep_the_class,
}
