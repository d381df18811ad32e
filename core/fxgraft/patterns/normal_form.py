"""The normal form: what each ATen op is, in a few ops that its equivalent spellings share.

Each rule returns the forms of a term, the normal one first. None looks far into its operands,
so that a chain of any length is spelled without recursion.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxgraft.graph.calls import arguments, op_name, parameters
from fxgraft.graph.fakes import VERBATIM
from fxgraft.graph.sizes import same_size
from fxgraft.graph.values import leaves
from fxgraft.inductor.internals.ops import OpOverload
from fxgraft.patterns.constants import DIM_NAMES, equal, number, rank_for_dims
from fxgraft.patterns.terms import FLOATS, Dim, Form, Inverse, Term, Terms, changes_first_argument

Rule = Callable[..., Sequence[Form]]
_RULES: dict[str, Rule] = {}
_CASTS = ("to", "_to_copy", "type_as", "prims.convert_element_type")
_NO_OPS = ("alias", "clone", "contiguous", "positive")
_RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_POINTWISE = {"add", "sub", "mul", "pow", "sqrt", "rsqrt", "reciprocal", "cast", "aten.clamp"}
_POINTWISE |= {"aten.clamp_min", "aten.log", "aten.exp", "aten.abs", "aten.neg"}
_EXPANDS = ("expand", "expand_as", "broadcast_to")
_PERMUTES = ("permute", "transpose", "swapaxes", "swapdims", "t", "mT", "numpy_T")
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split")
_BROADCASTING = ("add", "sub", "mul", "div")
_REDUCTION = ("self", "dim", "keepdim")
SHAPE_FROM_OTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")
"""These read only the dtype or the shape of any tensor after their first."""


def spell(terms: Terms, term: Term) -> Sequence[Form]:
    node = term.node
    assert node is not None
    if node.op != "call_function" or VERBATIM in node.meta:
        return ()
    if node.target is operator.getitem:
        item = Form("getitem", terms.operand(node.args, node), ("self", "index"))
        return [*_piece(terms, term, node), item]
    if not isinstance(node.target, OpOverload):
        return ()
    given = {name: terms.operand(value, node) for name, value in arguments(node).items()}
    if not DIM_NAMES.isdisjoint(given) and (rank := rank_for_dims(node)):
        given |= {name: _from_end(given[name], rank) for name in DIM_NAMES & given.keys()}
    name, declared = _functional_name(node), parameters(node.target)
    unique = (
        torch.Tag.nondeterministic_seeded in node.target.tags
        or "empty" in name
        or (bool(declared.written) and not changes_first_argument(node))
    )
    op = name if "." in name else f"aten.{name}"
    as_written = Form(op, tuple(given.values()), declared.names, unique)
    rule = _RULES.get(name)
    if rule is None or declared.has_out or term.shape is None:
        return [as_written]
    forms = [*rule(terms, term, *given.values()), as_written]
    if name in _BROADCASTING and (operands := _unexpanded(terms, term, *given.values())):
        return [*rule(terms, term, *operands), *forms]
    return forms


def _unexpanded(terms: Terms, out: Term, a: Any, b: Any, *rest: Any) -> tuple[Any, ...]:
    """The operands without an ``expand`` that broadcasting would have done anyway."""
    for expanded, other in ((a, b), (b, a)):
        node = expanded.node if isinstance(expanded, Term) else None
        is_expand = node is not None and op_name(node.target) in _EXPANDS
        if node and is_expand and isinstance(other, Term) and _same_shape(other, out):
            source = terms.read(node.all_input_nodes[0], node)
            return (source, b, *rest) if expanded is a else (a, source, *rest)
    return ()


def _functional_name(node: Node) -> str:
    name = op_name(node.target)
    return name.removesuffix("_") if changes_first_argument(node) else name


def _from_end(dim: Any, rank: int) -> Any:
    if isinstance(dim, tuple):
        return tuple(_from_end(item, rank) for item in dim)
    return Dim.of(dim, rank) if type(dim) is int else dim


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _made_by(value: Any, *names: str) -> bool:
    """Looks at the op of an operand, through casts, without spelling it."""
    node = value.node if isinstance(value, Term) else None
    while node is not None and op_name(node.target) in _CASTS + _NO_OPS and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node is not None and _functional_name(node) in names


def _has_variable(terms: Terms, *values: Any) -> bool:
    """Whether a captured scalar is among arguments that a normal form would leave out."""
    return terms.is_template and any(isinstance(leaf, Node) for leaf in leaves(values))


def _same(x: Term) -> list[Form]:
    return [Form("cast", (x, x.dtype), ("self", "dtype"))]


def _as_dtype(x: Term, dtype: torch.dtype | None) -> Term:
    if dtype is None or dtype is x.dtype:
        return x
    op = "cast" if dtype in FLOATS and x.dtype in FLOATS else "convert"
    return Term([Form(op, (x, dtype), ("self", "dtype"))], x.shape, dtype)


# Casts and views


@_rule(*_CASTS, *_NO_OPS)
def _cast(terms: Terms, out: Term, x: Term, *rest: Any) -> Sequence[Form]:
    devices = {term.holder.meta["val"].device for term in (out, x) if term.holder}
    if len(devices) > 1:
        return []
    return _same(x) if out.dtype is x.dtype else _as_dtype(x, out.dtype).forms


@_rule("dropout")
def _dropout(terms: Terms, out: Term, x: Term, p: Any, train: Any) -> Sequence[Form]:
    return _same(x) if train is False or (type(p) in (int, float) and p == 0) else []


@_rule("slice")
def _slice(
    terms: Terms, out: Term, x: Term, dim: Any, start: Any, end: Any, step: Any
) -> Sequence[Form]:
    if _has_variable(terms, dim, start, end, step) or not equal(step, 1):
        return []
    return _whole(terms, out, x) or _window(out, x, dim, 0 if start is None else number(start))


@_rule("narrow")
def _narrow(terms: Terms, out: Term, x: Term, dim: Any, start: Any, length: Any) -> Sequence[Form]:
    return [] if isinstance(start, Term) else _slice(terms, out, x, dim, start, length, 1)


def _piece(terms: Terms, out: Term, item: Node) -> Sequence[Form]:
    """One result of a split, as a slice."""
    split: Any
    split, index = item.args
    if op_name(split.target) not in _SPLITS or VERBATIM in split.meta or type(index) is not int:
        return []
    x, *rest, dim = (terms.operand(value, item) for value in arguments(split).values())
    if _has_variable(terms, rest, dim) or type(dim) is not int:
        return []
    start = sum(piece.shape[dim] for piece in split.meta["val"][:index])
    return _window(out, x, _from_end(dim, len(x.shape)), start)


def _window(out: Term, x: Term, dim: Any, start: Any) -> list[Form]:
    """However its ends are written, a slice is where it starts and how long it is."""
    assert x.shape is not None and out.shape is not None
    if statically_known_true(start < 0):
        start = start + x.shape[dim]
    if not (isinstance(dim, int) and statically_known_true(start >= 0)):
        return []
    return [Form("slice", (x, dim, start, out.shape[dim]), ("self", "dim", "start", "length"))]


@_rule(*_EXPANDS)
def _whole(terms: Terms, out: Term, x: Term, *rest: Any) -> Sequence[Form]:
    return _same(x) if _same_shape(out, x) and not _has_variable(terms, rest) else []


def _same_shape(a: Term, b: Term) -> bool:
    return a.shape is not None and b.shape is not None and same_size(a.shape, b.shape)


@_rule(*_RESHAPES)
def _reshape(terms: Terms, out: Term, x: Term, *rest: Any) -> Sequence[Form]:
    if out.dtype is not x.dtype or _has_variable(terms, rest):
        return []
    base = x
    while (node := base.node) is base.holder and node and op_name(node.target) in _RESHAPES:
        source = terms.read(node.all_input_nodes[0], node)
        if source.dtype is not out.dtype or VERBATIM in node.meta:
            break
        base = source
    shape, names = tuple(out.shape or ()), ("self", "shape")
    forms = [Form("reshape", (source, shape), names) for source in dict.fromkeys((base, x))]
    if _same_shape(out, base) or _same_shape(out, x):
        same = _same(x if _same_shape(out, x) else base)
        return forms if terms.is_template else same
    kept = _with_dims_kept(base, shape) if len(shape) > len(base.shape or ()) else None
    return [*(kept.forms if kept else _with_batch_dims(terms, out, x)), *forms]


def _with_dims_kept(x: Term, shape: tuple[Any, ...], depth: int = 8) -> Term | None:
    """``x`` viewed as ``shape``, if that only puts back the dims that a reduction dropped."""
    forms = []
    for form in x.forms if depth else ():
        if form.names[:3] == _REDUCTION and form.args[2] is False:
            source, dims = form.args[0], leaves(form.args[1])
            reduced = [
                1 if i - len(source.shape) in dims else n for i, n in enumerate(source.shape)
            ]
            if same_size(reduced, shape):
                forms.append(form._replace(args=(source, dims, True, *form.args[3:])))
        elif form.op in _POINTWISE and not forms:
            operands = [a for a in form.args if isinstance(a, Term) and a.shape]
            kept = {a: _same_shape(a, x) and _with_dims_kept(a, shape, depth - 1) for a in operands}
            if kept and all(kept.values()):
                args = tuple(kept.get(a, a) if isinstance(a, Term) else a for a in form.args)
                forms.append(form._replace(args=args))
    return Term(forms, shape, x.dtype) if forms else None


@_rule(*_PERMUTES)
def _permute(terms: Terms, out: Term, x: Term, *dims: Any) -> Sequence[Form]:
    if out.node is None or _has_variable(terms, dims):
        return []
    order = list(range(rank := len(x.shape or ())))
    if len(dims) == 1:
        order = [dim % rank for dim in dims[0]]
    elif dims or (op_name(out.node.target) == "mT" and rank > 1):
        a, b = dims or (-1, -2)
        if rank:
            order[a], order[b] = order[b], order[a]
    else:
        order.reverse()
    if order == sorted(order):
        return _same(x)
    return [Form("permute", (x, tuple(order)), ("self", "order"))]


# Arithmetic


@_rule("add")
def _add(terms: Terms, out: Term, a: Any, b: Any, alpha: Any = 1) -> Sequence[Form]:
    return [_sum(a, b, alpha)]


def _sum(a: Any, b: Any, alpha: Any = 1) -> Form:
    return Form("add", (a, b, alpha), ("operand", "operand", "alpha"))


@_rule("sub", "subtract")
def _sub(terms: Terms, out: Term, a: Any, b: Any, alpha: Any = 1) -> Sequence[Form]:
    return [Form("sub", (a, b, alpha), ("operand", "operand", "alpha"))]


@_rule("rsub")
def _rsub(terms: Terms, out: Term, a: Any, b: Any, alpha: Any = 1) -> Sequence[Form]:
    return _sub(terms, out, b, a, alpha)


@_rule("mul", "multiply")
def _mul(terms: Terms, out: Term, a: Any, b: Any) -> Sequence[Form]:
    if a is b:
        return _square(terms, out, a)
    if type(b) in (int, float) and b == 1 and _made_by(a, "reciprocal"):  # Python's 1 / x
        return _same(a)
    product = Form("mul", (a, b), ("factor", "factor"))
    for total, factor in ((a, b), (b, a)):
        if not isinstance(factor, Term) and (mean := _mean(total, factor)):
            return [mean, product]
    return [product]


def _mean(total: Any, factor: Any) -> Form | None:
    is_sum = _made_by(total, "sum", *_RESHAPES)
    form = total.chain(total.dtype)[-1].form("sum") if is_sum else None
    if form is None or not all(isinstance(dim, Dim) for dim in form.args[1]):
        return None
    count = math.prod(form.args[0].shape[dim] for dim in form.args[1])
    if isinstance(factor, Inverse):
        is_mean = equal(factor.of, count)
    else:
        is_mean = type(count) is int and count > 0 and equal(factor, 1 / count)
    return form._replace(op="mean") if is_mean else None


@_rule("div", "divide", "true_divide")
def _div(terms: Terms, out: Term, a: Any, b: Any, rounding: Any = None) -> Sequence[Form]:
    if rounding is not None:
        return []
    if not isinstance(b, Term):
        return _mul(terms, out, a, Inverse(b))
    inverse = Term(_reciprocal(terms, b, b), b.shape, b.dtype)
    return [Form("mul", (a, inverse), ("factor", "factor"))]


@_rule("reciprocal")
def _reciprocal(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    root = x.chain(x.dtype)[-1].form("sqrt") if _made_by(x, "sqrt", "pow", *_RESHAPES) else None
    forms = [Form("reciprocal", (x,)), _power(x, -1)]
    return [*_rsqrt(terms, out, root.args[0]), *forms] if root else forms


def _power(x: Any, exponent: Any) -> Form:
    return Form("pow", (x, exponent), ("base", "exponent"))


@_rule("square")
def _square(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    return [_power(x, 2), Form("mul", (x, x), ("factor", "factor"))]


@_rule("sqrt")
def _sqrt(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    return [Form("sqrt", (x,)), _power(x, 0.5)]


@_rule("rsqrt")
def _rsqrt(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    return [Form("rsqrt", (x,)), _power(x, -0.5)]


@_rule("pow")
def _pow(terms: Terms, out: Term, x: Any, exponent: Any) -> Sequence[Form]:
    special = {2: _square, 0.5: _sqrt, -0.5: _rsqrt, -1: _reciprocal}
    if type(exponent) in (int, float) and exponent in special:
        return special[exponent](terms, out, x)
    return [_power(x, exponent)]


@_rule("sum", "mean", "amax", "amin")
def _reduce(terms: Terms, out: Term, x: Term, *rest: Any) -> Sequence[Form]:
    dims, keepdim = rest[:2] if len(rest) > 1 else (None, False)
    rank = len(x.shape or ())
    dims = dims if isinstance(dims, tuple) else () if dims is None else (dims,)
    dims = dims or tuple(Dim.of(dim, rank) for dim in range(rank))
    if all(isinstance(dim, int) for dim in dims):
        dims = tuple(sorted(dims))
    assert out.node is not None
    source = _as_dtype(x, out.dtype) if x.dtype in FLOATS else x
    return [Form(op_name(out.node.target), (source, dims, keepdim), _REDUCTION)]


@_rule("softmax", "_softmax", "special_softmax")
def _softmax(terms: Terms, out: Term, x: Term, dim: Any, *rest: Any) -> Sequence[Form]:
    return [Form("softmax", (_as_dtype(x, out.dtype), dim), ("self", "dim"))]


@_rule("matmul", "mm", "bmm", "linalg_matmul")
def _matmul(terms: Terms, out: Term, a: Term, b: Term, *rest: Any) -> Sequence[Form]:
    return [] if rest else [Form("matmul", (a, b))]


# Composite ops


@_rule("linear")
def _linear(terms: Terms, out: Term, x: Term, weight: Term, bias: Any) -> Sequence[Form]:
    if weight.shape is None or len(weight.shape) != 2:
        return []
    product = out.derive("matmul", x, _transposed(weight, terms.transpose(weight)))
    return product.forms if bias is None else [_sum(product, bias)]


def _transposed(matrix: Term, holder: Node | None = None) -> Term:
    form = Form("permute", (matrix, (1, 0)), ("self", "order"))
    return Term([form], (matrix.shape or ())[::-1], matrix.dtype, holder=holder)


@_rule("addmm")
def _addmm(terms: Terms, out: Term, bias: Term, a: Term, b: Term, *scales: Any) -> Sequence[Form]:
    if not equal(scales, (1, 1)):
        return []
    products = [Form("matmul", (a, b))]
    # GPT-2's Conv1D is a linear layer that stores its weight the other way round.
    if not _made_by(b, *_PERMUTES) and (node := terms.transpose(b)):
        weight = Term((), (b.shape or ())[::-1], b.dtype, node, node)
        products.append(Form("matmul", (a, _transposed(weight))))
    return [_sum(Term(products, out.shape, out.dtype), bias)]


def _with_batch_dims(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    """``out`` as one product, if it only puts back the dims that an ``addmm`` had flattened."""
    if x.node is None or x.node is not x.holder or op_name(x.node.target) != "addmm":
        return []
    bias, rows, *rest = (terms.operand(value, x.node) for value in arguments(x.node).values())
    flat = rows.node
    if flat is None or flat is not rows.holder or op_name(flat.target) not in _RESHAPES:
        return []
    source = terms.read(flat.all_input_nodes[0], x.node)
    shape = tuple(out.shape or ())
    fits = same_size(source.shape or (), (*shape[:-1], rows.shape[-1]))
    is_plain = len(bias.shape) < 2 and source.dtype is rows.dtype and not _same_shape(out, x)
    return _addmm(terms, out, bias, source, *rest) if fits and is_plain else []


@_rule("sigmoid", "special_expit")
def _sigmoid(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    return [Form("sigmoid", (x,))]


@_rule("silu")
def _silu(terms: Terms, out: Term, x: Term) -> Sequence[Form]:
    return _mul(terms, out, x, out.derive("sigmoid", x))


@_rule("gelu")
def _gelu(terms: Terms, out: Term, x: Term, approximate: Any) -> Sequence[Form]:
    step = _Steps(terms, out)
    if approximate == "tanh":
        cubic = step(_add, x, step(_mul, step(_pow, x, 3), 0.044715))
        op, inner = "aten.tanh", step(_mul, cubic, math.sqrt(2 / math.pi))
    else:
        op, inner = "aten.erf", step(_mul, x, math.sqrt(0.5))
    gate = step(_add, inner.derive(op, inner, names=("self",)), 1)
    return _mul(terms, out, step(_mul, x, 0.5), gate)


@_rule("rms_norm")
def _rms_norm(
    terms: Terms, out: Term, x: Term, shape: Any, weight: Any, eps: Any
) -> Sequence[Form]:
    if _has_variable(terms, shape) or out.dtype not in FLOATS:
        return []
    step = _Steps(terms, out)
    if eps is None:
        eps = torch.finfo(torch.promote_types(out.dtype, torch.float32)).eps
    return step.normalised(x, len(shape), weight, eps).forms


@_rule("layer_norm")
def _layer_norm(
    terms: Terms, out: Term, x: Term, shape: Any, weight: Any, bias: Any, eps: Any, *rest: Any
) -> Sequence[Form]:
    if _has_variable(terms, shape):
        return []
    step = _Steps(terms, out)
    centred = step(_sub, x, step.mean(x, len(shape)))
    result = step.normalised(centred, len(shape), weight, eps)
    return result.forms if bias is None else [_sum(result, bias)]


class _Steps:
    """Builds the inside of a composite op, which torch computes in float32 at least."""

    def __init__(self, terms: Terms, out: Term) -> None:
        self._terms, self._shape = terms, out.shape or ()
        # bfloat16 has the range of float32, so there the op may stand for either precision.
        self._dtype = {torch.bfloat16: None, torch.float16: torch.float32}.get(out.dtype, out.dtype)  # type: ignore[arg-type]

    def __call__(self, rule: Rule, *args: Any) -> Term:
        term = Term((), self._shape, self._dtype)
        return Term(rule(self._terms, term, *args), self._shape, self._dtype)

    def mean(self, x: Term, count: int) -> Term:
        dims = tuple(Dim.of(dim, len(self._shape)) for dim in range(-count, 0))
        return self(lambda *_: [Form("mean", (x, dims, True), _REDUCTION)])

    def normalised(self, x: Term, count: int, weight: Any, eps: Any) -> Term:
        scale = self(_rsqrt, self(_add, self.mean(self(_square, x), count), eps))
        result = self(_mul, x, scale)
        return result if weight is None else self(_mul, result, weight)
