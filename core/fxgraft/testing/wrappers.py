"""Checks ``codegen_wrapper`` against the reference loop, on the same flat values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxgraft.drivers.wrappers import generate
from fxgraft.inductor.eager import is_subclass
from fxgraft.testing.host import Host, plugin
from fxgraft.testing.numbers import difference
from fxgraft.testing.reference import reference_wrapper
from fxgraft.testing.rewrites import compiled_outcome
from fxgraft.wrappers import Layout, Source, Spec, Subclass

_REFERENCE = "reference loop"
Use = tuple[Spec, list[Any], list[Any]]
"""A wrapper's spec, its arguments, and the flat results of the graph that it wraps."""


def check_wrapper(host: Host, fn: Callable[..., Any], *args: Any, dynamic: bool = False) -> None:
    """Check the wrappers of ``fn(*args)``, forward and backward, where ``args`` hold subclasses."""
    __tracebackhide__ = True
    uses: list[Use] = []
    compiled_outcome(Host(_reference_plugin(uses)), fn, args, dynamic=dynamic)
    if not uses:
        raise AssertionError("no wrapper is needed, since no input or result is a tensor subclass")
    subject = host._subject
    if not any([_check(host, subject, *use) for use in uses]):  # noqa: C419  (check them all)
        raise AssertionError(f"{subject} writes no code, so there is nothing to check.")


def check_wrapper_spec(
    host: Host, spec: Spec, args: Sequence[Any] = (), results: Sequence[Any] = ()
) -> None:
    """Check the answer to one ``spec``, given its ``args`` and the graph's flat ``results``.

    A "wrap" has no ``args``, and an "unwrap" no ``results``.
    """
    __tracebackhide__ = True
    subject = host._subject
    if not _check(host, subject, spec, list(args), results):
        raise AssertionError(f"{subject} writes no code, so there is nothing to check.")


def _reference_plugin(uses: list[Use] | None = None, after: Sequence[str] = ()) -> Any:
    def run(spec: Spec, compiled_fn: Any, given: list[Any]) -> Any:
        use: Use = (spec, [], list(given)) if spec.kind == "wrap" else (spec, list(given), [])
        if uses is not None:
            uses.append(use)

        def graph(flat: list[Any]) -> list[Any]:
            use[2].extend(compiled_fn(flat))
            return use[2]

        return reference_wrapper(spec, graph)(given)

    def codegen_wrapper(spec: Spec) -> Source | None:
        if spec.subclass is not None:
            return None
        graph = "compiled_fn" if spec.kind == "forward" else "None"
        text = f"def {spec.kind}(given): return run(spec, {graph}, given)"
        return Source(text, {"run": run, "spec": spec})

    return plugin(_REFERENCE, codegen_wrapper=codegen_wrapper, fxgraft_after=after)


def _check(host: Host, subject: str, spec: Spec, args: list[Any], results: Sequence[Any]) -> bool:
    """Whether the subject wrote any of the code. Where nobody writes the whole, the loop runs."""
    __tracebackhide__ = True
    others = [known.name for known in host._start([]).plugins]
    real = host._start(plugins=[*host._options["plugins"], _reference_plugin(after=others)])
    given: list[list[Any]] = []

    def graph(flat: list[Any]) -> Sequence[Any]:
        given.append(list(flat))
        return type(results)(results)  # type: ignore[call-arg]

    phase = "forward" if spec.kind == "forward" else "backward"
    code = generate(real, spec, phase, compiled_fn=graph)
    if code is None or (subject, "applied") not in {
        (r.plugin, r.status) for r in real.journal.remarks
    }:
        return False

    def arguments() -> Any:
        return type(results)(results) if spec.kind == "wrap" else list(args)  # type: ignore[call-arg]

    expected, passed = reference_wrapper(spec, graph)(arguments()), arguments()
    try:
        actual = code.function(passed)
    except Exception as error:
        raise AssertionError(f"with {subject}, the {spec.kind} wrapper raises {error!r}") from error

    problem = None
    if spec.kind == "forward":
        if len(given) != 2:
            problem = f"calls the graph {len(given) - 1} times"
        elif fault := _different(given[1], given[0], (), "flat input"):
            problem = f"passes the graph other values than the reference loop: {fault}"
        elif passed:
            problem = "does not clear its list of arguments, so the graph cannot free them"
    if problem is None and type(actual) is not type(expected):
        problem = f"returns a {type(actual).__name__}, not a {type(expected).__name__}"
    if problem is None and (fault := _different(actual, expected, spec.outputs, "result")):
        problem = f"returns other values than the reference loop: {fault}"
    if problem is not None:
        raise AssertionError(f"with {subject}, the {spec.kind} wrapper {problem}.")
    return True


def _different(
    actual: Sequence[Any], expected: Sequence[Any], layouts: Sequence[Layout], label: str
) -> str | None:
    if len(actual) != len(expected):
        return f"there are {len(actual)} {label}s, not {len(expected)}"
    padded = [*layouts, *[None] * len(expected)]
    for index, (got, wanted, layout) in enumerate(zip(actual, expected, padded)):
        if fault := _fault(got, wanted, layout, f"{label} {index}"):
            return fault
    return None


def _fault(got: Any, wanted: Any, layout: Layout | None, name: str) -> str | None:
    if got is wanted:
        return None
    if type(got) is not type(wanted):
        return f"{name} is a {type(got).__name__}, not a {type(wanted).__name__}"
    if not isinstance(layout, Subclass):
        # Equal is not enough for a tensor: a write through it must reach the original.
        same = not torch.is_tensor(got) or _same_memory(got, wanted)
        problem = difference({name: got}, {name: wanted}, 0.0)
        return problem or (None if same else f"{name} is another tensor, with equal values")
    try:
        facts = _facts(got)
        parts = [(part, getattr(got, part)) for part in layout.parts]
    except AttributeError as error:
        return f"{name} is incomplete: {error}"
    for fact, value in _facts(wanted).items():
        if not _equal(facts[fact], value):
            return f"the {fact} of {name} is {facts[fact]!r}, not {value!r}"
    faults = (_fault(x, getattr(wanted, p), layout.parts[p], f"{name}.{p}") for p, x in parts)
    return next(filter(None, faults), None)


def _facts(value: Any) -> dict[str, Any]:
    facts = {"size": tuple(value.size()), "stride": tuple(value.stride())}
    if is_subclass(value):
        metadata = value.__tensor_flatten__()[1]
        return facts | {"dtype": value.dtype, "device": value.device, "metadata": metadata}
    return facts


def _equal(a: Any, b: Any) -> bool:
    return a is b or (torch.equal(a, b) if torch.is_tensor(a) else bool(a == b))


def _same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.data_ptr(), a.stride()) == (b.data_ptr(), b.stride())
