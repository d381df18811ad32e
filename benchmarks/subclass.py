"""Times calls with 32 small TwoTensor inputs: whole calls, and the subclass wrapper alone.

Each row gives microseconds a call, the best of many rounds, and ours as a ratio of each peer.
"""

from __future__ import annotations

import argparse
import cProfile
import pstats
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft
from fxgraft.measure import best_times
from fxgraft.testing.reference import reference_flatten, reference_wrapper
from fxgraft.wrappers import Source, Spec

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.subclasses import assert_same, two

INPUTS = 32
CALLS = 20  # in one round
Function = Callable[..., Any]

REBUILD = """
def rebuild(a, b, size, stride):
    result = make(TwoTensor, size, stride, a.storage_offset(), dtype=a.dtype, device=a.device)
    result.a, result.b = a, b
    return result
"""


@fxgraft.hookimpl
def rebuild_two_tensor(spec: Spec) -> Source | None:
    """A third party's answer for its own type: it skips the checks in TwoTensor's constructor."""
    if spec.kind == "rebuild" and spec.subclass and spec.subclass.type is TwoTensor:
        make = torch.Tensor._make_wrapper_subclass
        return Source(REBUILD, {"make": make, "TwoTensor": TwoTensor})
    return None


THIRD_PARTY = types.SimpleNamespace(fxgraft_name="two_tensor", codegen_wrapper=rebuild_two_tensor)


def total(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (sum(inputs[1:], inputs[0]),)


def each(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(x + 1 for x in inputs)


def compile_anew(fn: Function, inputs: list[Any], **kwargs: Any) -> Function:
    """Compiles a copy of ``fn``: contestants that shared its code would try each other's guards."""
    copy = types.FunctionType(fn.__code__.replace(), fn.__globals__)
    compiled = torch.compile(copy, fullgraph=True, **kwargs)
    assert_same(compiled(*inputs), fn(*inputs))
    return compiled


def subclass_wrapper(compiled: Function, inputs: list[Any]) -> Function:
    """A copy of the wrapper that runs in a call, ours or torch's, with globals of its own."""
    found = []

    def watch(frame: types.FrameType, event: str, _: Any) -> None:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if (file.startswith("<fxgraft") and name == "forward") or "(subclass_wrapper)" in file:
            found.append(types.FunctionType(frame.f_code, dict(frame.f_globals)))

    sys.setprofile(watch)
    compiled(*inputs)
    sys.setprofile(None)
    return found[0]


def show(title: str, contestants: Mapping[str, Function], rounds: int) -> None:
    def repeated(call: Function) -> Function:
        def run() -> None:
            for _ in range(CALLS):
                call()

        return run

    times = best_times({name: repeated(call) for name, call in contestants.items()}, rounds)
    cells = [f"{name} {time / CALLS * 1e6:.1f}" for name, time in times.items()]
    ratios = [
        f"{times['fxgraft'] / times[n]:.3f} of {n}" for n in ("Inductor", "loop") if n in times
    ]
    ratios.append(f"with the plugin {times['plugin'] / times['Inductor']:.3f} of Inductor")
    print(f"  {title:14}{', '.join(cells)} us: {', '.join(ratios)}")


def compare(fn: Function, dynamic: bool, rounds: int, profile: bool) -> None:
    inputs, specs = [two(4, 8) for _ in range(INPUTS)], []
    spy = types.SimpleNamespace(
        fxgraft_name="spy", codegen_wrapper=fxgraft.hookimpl(lambda spec: specs.append(spec))
    )
    backends = {
        "Inductor": {},
        "fxgraft": {"backend": "fxgraft", "options": {"plugins": [spy]}},
        "plugin": {"backend": "fxgraft", "options": {"plugins": [THIRD_PARTY]}},
    }
    compiled = {n: compile_anew(fn, inputs, dynamic=dynamic, **kw) for n, kw in backends.items()}
    print(f"outputs: {len(fn(*inputs))}, {'dynamic' if dynamic else 'static'} shapes")
    show("whole call", {n: lambda f=f: f(*inputs) for n, f in compiled.items()}, rounds)

    # The wrappers alone, around a graph that does nothing. Dynamo passes the sizes first.
    spec = next(spec for spec in specs if spec.kind == "forward")
    args = [*inputs[0].shape[: len(spec.inputs) - INPUTS], *inputs]
    outs: list[Any] = []
    for layout, output in zip(spec.outputs, fn(*inputs)):
        reference_flatten(layout, output, outs)
    wrappers = {name: subclass_wrapper(f, inputs) for name, f in compiled.items()}
    for wrapper in wrappers.values():
        wrapper.__globals__["compiled_fn"] = lambda flat: outs
    wrappers["loop"] = reference_wrapper(spec, lambda flat: outs)
    for wrapper in wrappers.values():
        assert_same(wrapper(args[:]), fn(*inputs))
    show("wrapper alone", {n: lambda w=w: w(args[:]) for n, w in wrappers.items()}, rounds)

    if profile:
        with cProfile.Profile() as profiler:
            for _ in range(1000):
                compiled["fxgraft"](*inputs)
        pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--profile", action="store_true", help="show where a whole call goes")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {INPUTS} TwoTensor inputs of 4 x 8")
    for fn, dynamic in [(total, False), (total, True), (each, False)]:
        compare(fn, dynamic, options.rounds, options.profile)


if __name__ == "__main__":
    main()
