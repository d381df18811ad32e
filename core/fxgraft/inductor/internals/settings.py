"""The settings of Inductor and of AOTAutograd. Each config is loaded on first use."""

from collections.abc import Collection
from typing import Any


def inductor_settings() -> Any:
    from torch._inductor import config

    return config


def aot_settings() -> Any:
    from torch._functorch import config

    return config


def setting_names(settings: Any) -> Collection[str]:
    return settings._config.keys()
