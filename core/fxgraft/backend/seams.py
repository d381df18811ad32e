"""Probes each place where fxgraft attaches to torch, so that a missing one only turns itself off.

A probe asks what is there, never which version this is. Each costs microseconds.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from fxgraft.errors import PluginWarning
from fxgraft.inductor.fences import missing_from_lowering

TESTED = ("2.11", "2.13", "2.14", "2.16")
STAGE_SETTINGS = {
    "joint": "joint_custom_pre_pass",
    "post_grad": "post_grad_custom_pre_pass",
    "schedule": "post_grad_custom_post_pass",
}
REMAT_SETTING = "remat_using_tags_for_fwd_loss_bwd_graph"
AOT = "torch._functorch._aot_autograd"
FORWARD_WRAPPER = f"{AOT}.runtime_wrappers:AOTDispatchSubclassWrapper.post_compile"
BACKWARD_WRAPPER = f"{AOT}.subclass_codegen:codegen_backward_subclass_fns"

Check = Callable[[], str | None]
"""Returns what is missing, or None."""


def _exists(name: str) -> Check:
    def check() -> str | None:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"there is no {name.replace(':', '.')}"
        return None

    return check


def _loads(module: str) -> Check:
    """Our own module names what it needs of torch in its imports."""

    def check() -> str | None:
        try:
            importlib.import_module(f"fxgraft.backend.{module}")
        except (ImportError, AttributeError) as error:
            return str(error)
        return None

    return check


def _takes_patches() -> str | None:
    from torch._inductor.compile_fx import compile_fx

    absent = {"config_patches", "inner_compile"} - set(inspect.signature(compile_fx).parameters)
    return f"compile_fx takes no {min(absent)}" if absent else None


def _lowering_mentions(name: str) -> Check:
    return partial(missing_from_lowering, name)


def _setting(stage: str) -> Check:
    return _exists(f"torch._inductor.config:{STAGE_SETTINGS[stage]}")


class Seam(NamedTuple):
    loss: str
    checks: tuple[Check, ...]


_SEAMS = {
    "backend": Seam(
        "every plugin and option, so plain Inductor compiles",
        (_loads("captured"), _exists("torch._inductor.compile_fx:compile_fx"), _takes_patches),
    ),
    "pre_grad": Seam("the pre_grad stage (patterns before autograd)", (_loads("retrace"),)),
    "joint": Seam("the joint stage", (_setting("joint"),)),
    "post_grad": Seam(
        "the post_grad stage (patterns after autograd) and the graph caches",
        (_setting("post_grad"),),
    ),
    "schedule": Seam(
        "the schedule stage (passes that fix an order)",
        (_setting("schedule"), _lowering_mentions("additional_buffer_deps")),
    ),
    "allocations": Seam(
        "reading the generated code's allocations, so a budget goes by estimates",
        (_loads("budgeting"),),
    ),
    "lowering": Seam(
        "rules that are lowerings", (_lowering_mentions("_inductor_lowering_function"),)
    ),
    "rematerialize": Seam(
        "the rematerialize hook", (_exists(f"torch._functorch.config:{REMAT_SETTING}"),)
    ),
    "forward_wrapper": Seam(
        "the codegen_wrapper hook", (_exists(FORWARD_WRAPPER), _loads("subclass_swap"))
    ),
    "backward_wrapper": Seam("codegen_wrapper in the backward", (_exists(BACKWARD_WRAPPER),)),
}
OF_EVERY_COMPILE = [name for name in _SEAMS if name not in ("pre_grad", "allocations")]
# What the host must not offer without a seam. There, torch does the hook's job itself.
_SERVES = {
    "joint": "rematerialize",
    "rematerialize": "rematerialize",
    "forward_wrapper": "codegen_wrapper",
    "lowering": "lowering",
}
_KNOWN_ABSENT = {"2.11": {"backward_wrapper"}}
"""Documented differences of tested versions, which need no warning."""

_warned: set[str] = set()


def probe(names: Iterable[str] = _SEAMS) -> dict[str, str]:
    """Those seams that this torch lacks, each with a sentence on what that turns off and why."""
    missing = {}
    for name in names:
        if why := _first_problem(_SEAMS[name]):
            missing[name] = f"{_SEAMS[name].loss}, since {why}"
            if name == "backend":
                break
    return missing


def unavailable(missing: Mapping[str, str]) -> dict[str, str]:
    return {
        _SERVES[name]: f"this torch turns off {why}"
        for name, why in missing.items()
        if name in _SERVES
    }


def _first_problem(seam: Seam) -> str | None:
    try:
        return next(filter(None, (check() for check in seam.checks)), None)
    except (ImportError, AttributeError) as error:
        return str(error)


def unexpected(missing: Mapping[str, str]) -> list[str]:
    known = _KNOWN_ABSENT.get(".".join(torch.__version__.split(".")[:2]), set())
    return [reason for name, reason in missing.items() if name not in known]


def warn_once(missing: Mapping[str, str]) -> None:
    if set(reasons := unexpected(missing)) <= _warned:
        return
    _warned.update(reasons)
    rest = "" if "backend" in missing else " The rest works."
    warnings.warn(
        f"On torch {torch.__version__}, fxgraft turns off {'; and '.join(reasons)}.{rest} "
        f"fxgraft is tested on torch {', '.join(TESTED)}.",
        PluginWarning,
        stacklevel=1,
    )
