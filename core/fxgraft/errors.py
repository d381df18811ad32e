"""The exceptions and the warning that fxgraft raises, and the "did you mean" that ends them."""

import difflib
import reprlib
import traceback
from collections.abc import Iterable


class FxgraftError(Exception):
    """Base of every error that fxgraft raises."""


class OptionError(FxgraftError, ValueError):
    """An option has an unknown name or a bad value."""


class PluginError(FxgraftError):
    """A plugin is malformed, or it failed under ``on_error="raise"``."""


class CompileError(FxgraftError):
    """A plugin raises this to stop the compile on purpose. The host never contains it."""


class PluginWarning(UserWarning):
    """A plugin failed or torch lacks a seam, and the compile went on without it."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to ``name``."""
    choices = sorted(valid)
    if not choices:
        return "There are none to choose from."
    folded = {choice.lower(): choice for choice in choices}
    nearest = folded[difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0)[0]]
    listing = f" Choose from: {', '.join(choices)}." if 1 < len(choices) <= 12 else ""
    return f"Did you mean {nearest!r}?{listing}"


def describe(error: BaseException) -> str:
    """The error, with the place where it was raised."""
    if isinstance(error, FxgraftError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    where = f" [raised at {frames[-1].filename}:{frames[-1].lineno}]" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120


def brief(value: object) -> str:
    """The ``repr`` of what a user gave, cut to fit in a message however long or deep it is."""
    return _SHORT.repr(value)
