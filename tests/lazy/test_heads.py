"""Which outputs of a graph become lazy."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from support.lazy import OPTIONS, V, is_lazy, loss_of, operands, plain, same_as_plain

pytestmark = pytest.mark.usefixtures("no_codegen")
ours = partial(torch.compile, backend="fxgraft", options=OPTIONS)


def twice(x, w):
    z = F.linear(x, w)
    return z, z[:, 1:], z


def in_autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return (F.linear(x, w).float(),)


def without_grad(x, w):
    with torch.no_grad():
        z = F.linear(x, w)
    return z, x.sum()


HEADS = {
    "a bias": lambda x, w: (F.linear(x, w, w[:, 0]),),
    "matmul": lambda x, w: (x @ w.T,),
    "addmm": lambda x, w: (torch.addmm(w[:, 0], x.flatten(0, 1), w.T).view(3, 8, V),),
    "a soft cap": lambda x, w: (3 * torch.tanh(F.linear(x, w) / 3),),
    "in place": lambda x, w: (F.linear(x, w).mul_(2),),
    "an adapter": lambda x, w: (F.linear(x, w) + F.linear(x[..., :2], w[:, 2:]),),
    "two parts": lambda x, w: (torch.cat([F.linear(x, w), F.linear(x, 2 * w)], -1),),
    "views": twice,
    "one of several results": lambda x, w: (F.linear(x, w).sort(-1).values,),
    "several views": lambda x, w: ((z := F.linear(x, w)), *z.split(V // 2, -1)),
    "autocast": in_autocast,
    "no_grad": without_grad,
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_becomes_lazy_and_keeps_its_values_and_gradients(name):
    outcomes = []
    for head in (HEADS[name], ours(HEADS[name], fullgraph=True)):
        x, w, y = operands()
        z, *others = head(x, w)
        assert is_lazy(z) == (head is not HEADS[name])
        z[:, 1] += 1
        (loss_of(z, y) + x.sum() + w.sum()).backward()
        outcomes.append(plain((z, others, x.grad, w.grad)))
    loose = {"rtol": 2e-2, "atol": 2e-2} if name == "autocast" else {}
    torch.testing.assert_close(*outcomes, **loose)


def overwritten(x, w):
    hidden = x * 2
    z = F.linear(hidden, w)
    hidden.zero_()
    return z


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (overwritten, "may change them or an operand in place"),
        (lambda x, w: F.linear(x, w) + torch.rand(3, 8, V), "would be no smaller"),
        (lambda x, w: F.linear(x[0, :3], torch.cat([w] * 4)), "would be no smaller"),
    ],
)
def test_a_head_that_cannot_wait_is_declined(head, reason):
    x, w, _ = operands()
    with torch.no_grad(), fxgraft.record() as report:
        z = ours(head)(x, w)
    assert not is_lazy(z) and z.shape == head(x.detach(), w.detach()).shape
    assert [r.status for r in report.remarks if reason in r.message] == ["declined"]


def test_other_outputs_stay_plain():
    x, w, _ = operands()
    small, hidden = ours(lambda x, w: (F.linear(x[0, :2], w), F.linear(x, w[:16])))(x, w)
    assert type(small) is type(hidden) is torch.Tensor


def test_it_is_off_until_asked_for(monkeypatch):
    x, w, _ = operands()
    options = {"chunking.chunk_bytes": 1024}
    assert not is_lazy(torch.compile(F.linear, backend="fxgraft", options=options)(x, w))
    torch.compiler.reset()
    monkeypatch.setenv("FXGRAFT_OPTIONS", "enable=lazy, lazy.min_bytes=1024")
    assert is_lazy(torch.compile(F.linear, backend="fxgraft", options=options)(x, w))


@pytest.mark.parametrize("chunk_bytes", [None, 1024, "1GiB"])
@pytest.mark.parametrize(("rows", "expected"), [(511, False), (512, True)])
def test_logits_are_lazy_from_32_mib_whatever_a_chunk_is(rows, expected, chunk_bytes):
    head = ours(F.linear, options={"enable": ["lazy"], "chunking.chunk_bytes": chunk_bytes})
    assert is_lazy(head(torch.randn(rows, 4), torch.randn(16384, 4))) == expected


def test_returned_logits_get_a_gradient_beside_the_loss_of_the_graph():
    y = operands()[2]
    kept = []
    model = ours(lambda x, w: (z := F.linear(x, w), loss_of(z, y)))

    def head(x, w):
        z, loss = model(x, w)
        kept.append(loss)
        return z

    def use(z, y, x, w):
        ((kept[0] if kept else loss_of(z, y)) + z.logsumexp(-1).square().mean()).backward()

    assert same_as_plain(use, head, compiled=True) == []


def test_verify_runs_beside_it():
    x, w, y = operands()
    z = torch.compile(F.linear, backend="fxgraft", options=OPTIONS | {"verify": True})(x, w)
    assert is_lazy(z)
    torch.testing.assert_close(*plain([loss_of(z, y), loss_of(F.linear(x, w), y)]))
