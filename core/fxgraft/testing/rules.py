"""Checks scale and chunk rules by running the op, on every question that a host could ask."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.answers import Refuse, Scale, Split
from fxgraft.inductor.internals import pytree
from fxgraft.inductor.internals.fakes import FakeTensorMode
from fxgraft.inductor.internals.ops import OpOverload, schema_of
from fxgraft.testing.calls import Call
from fxgraft.testing.host import Host
from fxgraft.testing.numbers import difference, named, tolerance_for

_FACTORS = (0.25, 3.0, 0.0, -2.5)


def check_scale_rule(
    host: Host,
    op: Any,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    must_accept: bool = True,
) -> list[Call]:
    """Check ``propagate_scale`` against ``op(s * x) == s * op(x)``, and return the answers.

    ``op`` is an op, or a function or graph whose every op is tried. The host is asked about each
    subset of the float inputs, with a factor of any sign and with one marked nonnegative.
    """
    __tracebackhide__ = True
    answers = []
    for case in _cases(op, args, kwargs or {}):
        floats = [n for n, x in case.tensors.items() if x.is_floating_point()]
        for scaled, nonnegative in itertools.product(_subsets(floats), (False, True)):
            scale = Scale("s", nonnegative)
            call = _ask(
                host, "propagate_scale", node=case.node, scales=dict.fromkeys(scaled, scale)
            )
            if call is None:
                continue
            answers.append(call)
            if call.accepted and (fault := _scale_fault(case, scaled, scale, call, tolerance)):
                raise AssertionError(
                    f"{call.plugin} moves a factor from {case.names(scaled)} through "
                    f"{case.node.target}, but {fault}"
                )
    return _concluded(host, answers, must_accept, "factor")


def _scale_fault(
    case: _Case, scaled: Sequence[Node], scale: Scale, call: Call, tolerance: float | None
) -> str | None:
    if call.answer != scale:
        return f"it answers with {call.answer}, which no input carries"
    whole = case.run({})
    if not all(x.is_floating_point() for x in pytree.tree_leaves(whole) if torch.is_tensor(x)):
        return "the result is not a float, so it cannot carry one"
    for s in (s for s in _FACTORS if s >= 0 or not scale.nonnegative):
        expected = pytree.tree_map_only(Tensor, partial(operator.mul, s), whole)
        actual = case.run({node: s * case.tensors[node] for node in scaled})
        if problem := case.difference(actual, expected, tolerance):
            advice = " If it holds only for s >= 0, require scale.nonnegative." if s < 0 else ""
            return f"op(s * x) is not s * op(x) for s = {s}: {problem}.{advice}"
    return None


def check_chunk_rule(
    host: Host,
    op: Any,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    must_accept: bool = True,
) -> list[Call]:
    """Check ``propagate_chunk``: the joined slices must equal the whole. Returns the answers.

    ``op`` is as for ``check_scale_rule``. The host is asked about each dimension of each input,
    alone and together with each dimension of that size in another input.
    """
    __tracebackhide__ = True
    answers = []
    for case in _cases(op, args, kwargs or {}):
        for splits in _splits(case.tensors):
            call = _ask(host, "propagate_chunk", node=case.node, splits=splits)
            if call is None:
                continue
            answers.append(call)
            if call.accepted and (fault := _chunk_fault(case, splits, call.answer, tolerance)):
                cut = " and ".join(f"{case.names([n])} along {d}" for n, d in splits.items())
                raise AssertionError(
                    f"{call.plugin} lets {case.node.target} run on slices of {cut}, with the "
                    f"output {call.answer.output!r}, but {fault}."
                )
    return _concluded(host, answers, must_accept, "split")


def _splits(tensors: Mapping[Node, Tensor]) -> Iterator[dict[Node, int]]:
    axes = [(n, dim, size) for n, x in tensors.items() for dim, size in enumerate(x.shape)]
    axes = [axis for axis in axes if axis[2] > 1]
    yield from ({node: dim} for node, dim, _ in axes)
    for (a, a_dim, a_size), (b, b_dim, b_size) in itertools.combinations(axes, 2):
        if a is not b and a_size == b_size:
            yield {a: a_dim, b: b_dim}


def _chunk_fault(
    case: _Case, splits: Mapping[Node, int], split: Split, tolerance: float | None
) -> str | None:
    source, dim = next(iter(splits.items()))
    rows = case.tensors[source].shape[dim]
    for node, dim in split.inputs.items():
        if node not in case.tensors:
            return f"the Split names {node}, which is not a tensor input"
        shape = case.tensors[node].shape
        if not -len(shape) <= dim < len(shape) or shape[dim] != rows:
            return f"dimension {dim} of {case.names([node])} {list(shape)} does not hold the rows"
        if splits.get(node, dim) % len(shape) != dim % len(shape):
            return None  # it asks for another slicing than the one at hand, so the host declines
    whole = pytree.tree_leaves(case.run({}))
    joins = split.output if isinstance(split.output, tuple) else (split.output,)
    if len(joins) != len(whole):
        return f"the op has {len(whole)} results"

    dims = {**split.inputs, **splits}
    for edges in dict.fromkeys([(0, 1, rows), (0, rows // 2, rows - 1, rows)]):
        parts = []
        try:
            for start, end in itertools.pairwise(dict.fromkeys(edges)):
                slices = {n: case.tensors[n].narrow(d, start, end - start) for n, d in dims.items()}
                slices = {node: x.contiguous() for node, x in slices.items()}
                parts.append(pytree.tree_leaves(case.run(slices, (joins[0], end - start))))
            joined = [_join(results, how) for results, how in zip(zip(*parts), joins)]
        except Exception as error:
            reason = str(error).partition("\n")[0]
            return f"the slices cannot be run and joined: {type(error).__name__}: {reason}"
        if problem := case.difference(joined, whole, tolerance):
            return f"once the slices are joined, {problem}"
    return None


def _join(parts: Sequence[Any], how: int | str) -> Any:
    if parts[0] is None:
        return None
    if isinstance(how, int):
        return torch.cat(list(parts), how)
    return getattr(torch.stack(list(parts)), how)(0).to(parts[0].dtype)


class _Case:
    """One op in a graph, with the real values of its inputs."""

    def __init__(self, node: Node, values: Mapping[Node, Any]) -> None:
        self.node, self._op = node, node.target
        self._values = {source: values[source] for source in node.all_input_nodes}
        self.tensors = {n: x for n, x in self._values.items() if torch.is_tensor(x)}
        self._parameters = [a.name for a in schema_of(self._op).arguments]  # type: ignore[arg-type]

    def run(self, replaced: Mapping[Node, Tensor], rows: tuple[Any, int] = (None, 0)) -> Any:
        """``rows`` is a dimension of the result and its length, for an argument named "size"."""
        values = pytree.tree_map_only(Tensor, Tensor.clone, {**self._values, **replaced})
        args, kwargs = map_arg((list(self.node.args), self.node.kwargs), values.__getitem__)
        args = list(args)
        if isinstance(rows[0], int) and "size" in self._parameters[: len(args)]:
            size = list(self.node.meta["val"].shape)
            size[rows[0]] = rows[1]
            args[self._parameters.index("size")] = size
        return self._op(*args, **kwargs)  # type: ignore[operator]

    def difference(self, actual: Any, expected: Any, tolerance: float | None) -> str | None:
        if tolerance is None:
            tolerance = tolerance_for(list(self.tensors.values()), expected)
        return difference(named("the result", actual), named("the result", expected), tolerance)

    def names(self, nodes: Sequence[Node]) -> str:
        """The op's own names for these inputs."""
        arguments = dict(zip(self._parameters, self.node.args)) | self.node.kwargs
        found = [
            name
            for name, argument in arguments.items()
            if any(leaf is node for leaf in pytree.tree_leaves(argument) for node in nodes)
        ]
        return " and ".join(map(repr, found))


def _cases(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[_Case]:
    from fxgraft.backend.dry_run import op_overload

    op = op_overload(op)
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, (args, dict(kwargs)))
    tensors = list(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
    if isinstance(op, GraphModule):
        gm, tensors = op, list(args)
    elif isinstance(op, OpOverload):
        graph = Graph()
        names = (f"input_{index}" for index in itertools.count())
        call = pytree.tree_map_only(
            Tensor, lambda _: graph.placeholder(next(names)), (args, kwargs)
        )
        graph.output(graph.call_function(op, *call))
        gm = GraphModule(torch.nn.Module(), graph)
    else:

        def flat(*given: Tensor) -> Any:
            queue = iter(given)
            a, k = pytree.tree_map_only(Tensor, lambda _: next(queue), (args, kwargs))
            return op(*a, **k)

        gm = make_fx(flat)(*tensors)

    interpreter, mode = Interpreter(gm, garbage_collect_values=False), FakeTensorMode()
    interpreter.run(*(x.clone() if torch.is_tensor(x) else x for x in tensors))
    for node, value in interpreter.env.items():
        if node.op != "output":
            node.meta["val"] = pytree.tree_map_only(Tensor, mode.from_tensor, value)
    ops = (node for node in gm.graph.nodes if node.target is not operator.getitem)
    return [_Case(node, interpreter.env) for node in ops if isinstance(node.target, OpOverload)]


def _subsets(nodes: Sequence[Node]) -> Iterator[tuple[Node, ...]]:
    """All of them for up to six inputs. A long ``cat`` gets the smallest and the largest."""
    for count in range(1, len(nodes) + 1):
        if len(nodes) <= 6 or count in (1, len(nodes) - 1, len(nodes)):
            yield from itertools.combinations(nodes, count)


def _ask(host: Host, hook: str, **arguments: Any) -> Call | None:
    """The call that answered, with all of the question, whatever the hook declares."""
    answer = host.ask(hook, **arguments)
    if answer is None:
        return None
    answered = (c for c in reversed(host.calls) if c.hook == hook and c.answer is answer)
    return Call(next(answered).plugin, hook, arguments, answer)


def _concluded(host: Host, answers: list[Call], must_accept: bool, what: str) -> list[Call]:
    __tracebackhide__ = True
    if must_accept:
        subject = host._subject
        own = [call.answer for call in answers if call.plugin == subject]
        if all(isinstance(answer, Refuse) for answer in own):
            reasons = "".join(dict.fromkeys(f"\n  {answer.reason}" for answer in own))
            raise AssertionError(
                f"{subject} accepts no {what}, so there is nothing to check.{reasons}"
            )
    return answers
