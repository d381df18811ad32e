"""Lets ``transformers.Trainer`` name fxgraft as its backend.

Trainer hands the name to accelerate, which checks it against a closed enum before torch, and so
fxgraft, ever sees it. torch calls ``install`` as it is imported, by entry point. When accelerate
is imported, if ever, the enum gains one member; nothing else changes. This module stands outside
``fxgraft`` so that it costs other programs no imports. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to
keep torch from loading it.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__: list[str] = []

_MODULE = "accelerate.utils.dataclasses"
_NAME = "FXGRAFT"


def install() -> None:
    if _MODULE in sys.modules:
        _extend(sys.modules[_MODULE])
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """An import hook for one module. It takes itself out once that has loaded."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self._searching:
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
                if module.__name__ == _MODULE and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _extend(module)

            loader.exec_module = exec_module
        return spec


def _extend(module: ModuleType) -> None:
    # A release that is built differently must still import.
    with contextlib.suppress(AttributeError, TypeError):
        backends = module.DynamoBackend
        if _NAME not in backends.__members__:
            member: Any = str.__new__(backends, _NAME)
            member._name_ = member._value_ = _NAME
            setattr(backends, _NAME, member)
            backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member
            backends._member_names_.append(_NAME)
