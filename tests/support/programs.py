"""A Hypothesis strategy for small programs, as source text that shrinks and can be read.

Each statement runs in eager mode as it is drawn, so that the next one can fit the shapes.
"""

import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from cases.inductor_faults import shift_into
from cases.slow_link import gathered, reduced

VOCAB = 40
GLOBALS = {"torch": torch, "F": F, "checkpoint": checkpoint}
GLOBALS |= {"gathered": gathered, "reduced": reduced}
GLOBALS |= {"shift_into": shift_into}
ARGUMENTS = "x, u, a, b, bias, state, w, labels, queue, teacher, order"
BUFFERS = ("state", "queue")

# {t} and {s} are tensors so far. {d} is a dimension of {t}. {p} and {q} are the two buffers, in
# either order. A statement that raises is dropped.
FAMILIES = {
    "view": [
        "{t}.transpose(0, -1)",
        "{t}.flatten()[: 6 * ({t}.numel() // 6)].view(-1, 6)",
        "{t}.unsqueeze({d})",
        "{t}[1:]",
        "{t}[::2]",
        "{t}.select({d}, 0)",
        "{t}.unflatten(0, (2, -1))",
        "{t}.expand(2, *{t}.shape)",
        "{t}.detach()",
        "{t}.chunk(2, {d})[-1]",
    ],
    "pointwise": [
        "{t} + {s}",
        "{t} * {s}.tanh()",
        "torch.add({t}, {s}, alpha=3)",
        "{t} - {t}.mean({d}, keepdim=True)",
        "torch.where({s} > 0.013, {t}, 0.5)",
        "F.silu({t})",
        "{t}.softmax({d})",
        "{t}.sum({d}) / 3",
    ],
    "cast": ["{t}.double()", "{t}.float()", "{t}.bfloat16().float()", "{t} + labels[:6] % 3"],
    "matmul": [
        "{t} @ a + {s}",
        "{s} + {t} @ b",
        "{t} @ a + {s} @ b",
        "torch.add({t} @ a, {s}, alpha=-2)",
        "(lambda m: m + m)({t} @ b)",
        "torch.cat([{t} @ a, {s} @ b], {d})",
        "torch.cat([F.linear({t}, a, bias), F.linear({s}, b, bias)], {d})",
        "(lambda c: torch.cat([c, c[:, :3]], 1))(torch.cat([{t}, {s}], 1))",
    ],
    "mutation": [
        "{t}.clone().mul_(0.5)",
        "(lambda c: (c[0].add_(1), c)[1])({t}.clone())",
        "(lambda m: (state.add_(1), m + {s})[1])(state @ a.detach())",
        "state[1:].mul_(-0.5).clone()",
        "{t} + state.copy_(u.detach()[:6]).sum()",
    ],
    "read of a buffer": [
        "{p}.clone()",
        "{p}.T.clone()",
        "{p}[order]",
        "{p}.double().float()",
        "{p} + torch.zeros_like({p})",
        "{t} * {p}[0].clone()",
        "{t} * {p}[order[:1]]",
        "{t} / ({p}[1].square() + 1).sqrt()",
        "{t} @ {p}.clone()",
        "({t} + {p}[2]).sin()",
        "{p}[0].expand(6, 6).index_add(0, order[:3], a[:3])",
    ],
    "checkpoint": [
        "checkpoint(lambda h: (h @ a).tanh() @ b, {t}, use_reentrant=False)",
        "checkpoint(lambda h, g: h.sin() * g.cos(), {t}, {s}, use_reentrant=False)",
    ],
    "collective": ["{t} + reduced(state.clone()).mean()", "{t} @ gathered(state[:3].clone())"],
}
WRITES = [
    "{p}.add_(1)",
    "{p}.mul_(0.5)",
    "{p}.lerp_({t}.detach().float().mean(), 0.25)",
    "{p}.copy_({q})",
    "{p}.copy_({t}.detach())",
    "{p}[0:, :] = {q}[0:, :]",
    "{p}[1] = {q}[2]",
    "{p}[order[:2]] = {t}.detach()[:2]",
    "{p}[order[:3]] = {p}[:3].clone()",
    "{p}[:, order] = {p}.T.clone()",
    "{p}.index_add_(0, order, {p}.clone())",
    "{p}[1:] = {p}[:-1].clone()",
    "{p}.copy_({p}.roll(1, 0))",
    "spare = {p}.clone(); {p}.copy_({q}); {q}.copy_(spare)",
    "shift_into({p}.clone(), {p})",
    "shift_into({q}, {p})",
    "torch._foreach_add_([{p}, {q}], [{q} * 0.5, {p}.clone()])",
]
# What the caller may write between the forward and the backward.
LATE_WRITES = (*BUFFERS, "teacher", "bias", "w", "x")
LOGITS = [
    "{t} @ w.T",
    "F.linear({t}, w, w[:, 0])",
    "({t} @ w.T).double()",
    "({t} @ w.T).tanh() * 3",
]
LOSSES = [
    "F.cross_entropy(z.reshape(-1, VOCAB), y)",
    "F.cross_entropy(z.reshape(-1, VOCAB)[:-1], y[1:], label_smoothing=0.1, reduction='sum')",
    "z.logsumexp(-1).square().mean()",
    "F.kl_div(z.log_softmax(-1), (z.detach() / 2).softmax(-1), reduction='sum')",
    "z.reshape(-1, VOCAB).log_softmax(-1).gather(1, y[:, None]).mean().mul(0.1).sigmoid()",
    "F.kl_div(z.log_softmax(-1), (z.detach()[..., :6] @ teacher.T.to(z)).softmax(-1)).sin()",
    "z.softmax(0).square().sum()",
]


@dataclass
class Program:
    source: str
    kind: str
    """"training", "inference", "whole step" or "subclass"."""
    dynamic: bool
    late_write: str | None = None
    """The input that is written between the forward and the backward."""
    plugins: tuple[str, ...] = ()
    """The optional plugins that are on."""

    def __repr__(self):
        return f"\n# {self.kind, self.dynamic, self.late_write, self.plugins}\n{self.source}"

    def function(self):
        scope = GLOBALS | {"VOCAB": VOCAB}
        exec(self.source, scope)
        return scope["program"]


def make_inputs(rows=12):
    generator = torch.Generator(torch.get_default_device()).manual_seed(rows)
    shapes = [(rows, 6), (rows, 6), (6, 6), (6, 6), (6,), (6, 6), (VOCAB, 6)]
    tensors = [torch.randn(shape, generator=generator) / 2 for shape in shapes]
    for position in (0, 1, 2, 3, 4, 6):
        tensors[position].requires_grad_()
    labels = torch.randint(VOCAB, (997,), generator=generator)
    others = [torch.randn(shape, generator=generator) / 2 for shape in [(6, 6), (VOCAB, 6)]]
    return [*tensors, labels, *others, torch.randperm(6, generator=generator)]


class _Writer:
    def __init__(self, draw):
        self.draw, self.lines, self.names = draw, [], ["x", "u"]
        self.writes_only_plain = False
        self.scope = GLOBALS | {"VOCAB": VOCAB} | dict(zip(ARGUMENTS.split(", "), make_inputs()))

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def assign(self, name, template):
        """Add the statement, unless it raises or gives something empty or large."""
        line, trial = self._try(f"{name} = {template}")
        if trial is None or not (0 < trial[name].numel() <= 4000 and trial[name].isfinite().all()):
            return False
        self.scope[name] = trial[name]
        self.lines.append(line)
        return True

    def write(self, template):
        line, trial = self._try(template)
        self.lines += [line] if trial else []

    def _try(self, template):
        t, s = self.pick(self.names[::-1][:3]), self.pick(self.names[::-1])
        d = self.pick(range(max(1, self.scope[t].dim())))
        p, q = self.pick([BUFFERS, BUFFERS[::-1]])
        line = template.format(t=t, s=s, d=d, p=p, q=q)
        if self.writes_only_plain and re.search(r"(copy_|lerp_|\] = ).*detach", template):
            return line, None
        trial = self.scope | {name: self.scope[name].clone() for name in BUFFERS}
        try:
            exec(line, trial)
        except (RuntimeError, IndexError, ValueError):
            return line, None
        return line, trial


@st.composite
def programs(draw):
    writer = _Writer(draw)
    kind = writer.pick(["training", "training", "whole step", "inference", "subclass"])
    plugins = writer.pick([(), (), (), ("budget",), ("lazy",), ("budget", "lazy")])
    families = [name for name in FAMILIES if (kind, name) != ("subclass", "collective")]
    writer.writes_only_plain = kind == "subclass"  # torch takes no subclass into a plain buffer
    # Half of the programs are about buffers, and most of those end in no large loss.
    has_buffers = draw(st.booleans())
    families += ["read of a buffer", "write"] * (4 if has_buffers else 0)
    for _ in range(draw(st.integers(3, 12))):
        name, family = f"t{len(writer.names)}", writer.pick(families)
        if family == "write":
            writer.write(writer.pick(WRITES))
        elif writer.assign(name, writer.pick(FAMILIES[family])):
            writer.names.append(name)

    terms = [f"{name}.sin().mean()" for name in {writer.names[-1]: 0, writer.pick(writer.names): 0}]
    extras = [writer.pick(writer.names) for _ in range(draw(st.integers(0, 2)))]
    logits = [writer.pick(LOGITS), "(x + {t}.mean()) @ w.T"]
    has_loss = not has_buffers or writer.pick([False, False, False, True])
    if has_loss and any(writer.assign("z", template) for template in logits):
        writer.assign("y", "labels[: z.numel() // VOCAB]")
        if writer.assign("main", writer.pick(LOSSES)):
            is_returned = "lazy" in plugins or draw(st.booleans())
            terms += ["main"] * (not is_returned or "lazy" not in plugins or draw(st.booleans()))
            extras += ["z"] * is_returned
    lines = [*writer.lines, f"loss = {' + '.join(terms)} + x.mean()"]
    if kind == "subclass":  # torch refuses a gradient whose type is not its output's
        lines.append(f"return [loss + u.mean(), {', '.join(f'{e}.detach()' for e in extras)}]")
    elif kind == "whole step":
        lines.append("grads = torch.autograd.grad(loss, (x, u, a, b, bias, w), allow_unused=True)")
        lines.append(f"return [t.detach() for t in [{', '.join(['loss', *extras])}]], grads")
    else:
        lines.append(f"return [{', '.join(['loss', *extras])}]")
    source = "\n    ".join([f"def program({ARGUMENTS}):", *lines])
    dynamic = writer.pick([False, False, False, True])
    late_write = writer.pick([None, None, *LATE_WRITES]) if kind == "training" else None
    return Program(source, kind, dynamic, late_write, plugins)
