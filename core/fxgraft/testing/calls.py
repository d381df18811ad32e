"""Records the calls that a host makes to its plugins' hooks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

from fxgraft.answers import Refuse
from fxgraft.backend.assembly import StandardHost
from fxgraft.host.discovery import Plugin
from fxgraft.host.options import ENVIRONMENT_VARIABLE
from fxgraft.host.registration import Implementation
from fxgraft.report import Remark


@dataclass
class Call:
    """One call of one plugin's hook."""

    plugin: str
    hook: str
    arguments: Mapping[str, Any]
    """Those that the implementation declares, by name."""
    answer: Any = None
    error: BaseException | None = None

    @property
    def accepted(self) -> bool:
        """Whether it answered, and with something other than a ``Refuse``."""
        return not isinstance(self.answer, Refuse | None)


class RecordingHost(StandardHost):
    """The real host, which notes each hook call in ``calls``."""

    def __init__(
        self, options: Mapping[str, Any], calls: list[Call], journals: list[list[Remark]]
    ) -> None:
        """The list of its remarks joins ``journals``."""
        self._calls, self._journals = calls, journals
        with mock.patch.dict(os.environ, {ENVIRONMENT_VARIABLE: ""}):
            super().__init__(options)
        journals.append(self.journal.remarks)

    def _another(self, source: str) -> StandardHost:
        return RecordingHost(self.given or {}, self._calls, self._journals)

    def _read_hooks(self, plugin: Plugin) -> dict[str, list[Implementation]]:
        hooks = super()._read_hooks(plugin)
        for hook, implementations in hooks.items():
            for implementation in implementations:
                implementation.function = _Recording(plugin.name, hook, implementation, self._calls)
        return hooks


class _Recording:
    def __init__(self, plugin: str, hook: str, impl: Implementation, calls: list[Call]) -> None:
        self.__wrapped__: Callable[..., Any] = impl.function
        self._plugin, self._hook, self._names, self._calls = plugin, hook, impl.required, calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._plugin, self._hook, dict(zip(self._names, args)) | kwargs)
        self._calls.append(call)
        try:
            call.answer = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            call.error = error
            raise
        return call.answer
