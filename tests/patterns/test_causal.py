"""A mask becomes ``is_causal`` only if it is causal at every size."""

import pytest
import torch
import torch.nn.functional as F

from fxgraft.testing import Host


def rows(n):
    return torch.arange(n)[:, None]


def packed(positions):
    """As Hugging Face tells sequences apart: by where the positions do not rise by one."""
    ids = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    n, batch = positions.shape[1], torch.arange(1)[:, None, None, None]
    q, k = rows(n)[None, None], torch.arange(n)[None, None, None]
    return (positions[batch, k] <= positions[batch, q]) & (ids[batch, q] == ids[batch, k])


def written(n):
    (mask := torch.arange(n) <= rows(n))[:, 0] = False
    return mask.clone() | (torch.arange(n) == rows(n))


CAUSAL = {
    "le": lambda n: torch.arange(n) <= rows(n),
    "gt": lambda n: (rows(n) + 1 > torch.arange(n))[None].expand(2, 1, n, n),
    "offsets": lambda n: rows(n) + 5 >= torch.arange(5, n + 5),
    "tril": lambda n: torch.ones(n, n, dtype=torch.bool).tril(),
    "positions": lambda n: packed(torch.arange(n)[None]),
}
OTHERS = {
    "transposed": lambda n: torch.arange(n) >= rows(n),
    "one ahead": lambda n: torch.arange(n) <= rows(n) + 1,
    "steps of two": lambda n: torch.arange(0, 2 * n, 2) <= rows(n),
    "a window": lambda n: (torch.arange(n) <= rows(n)) & (torch.arange(n) > rows(n) - 3),
    "a wider triangle": lambda n: torch.ones(n, n, dtype=torch.bool).tril(1),
    "one row for all": lambda n: torch.ones(1, n, dtype=torch.bool).tril().expand(n, n),
    "packed": lambda n: packed(torch.arange(n)[None] % 4),
    "written": written,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CAUSAL | OTHERS)
def test_a_mask_is_dropped_only_if_it_is_causal(name, dynamic):
    def attend(x):
        return F.scaled_dot_product_attention(
            x, x, x, (CAUSAL | OTHERS)[name](x.shape[2]), scale=0.3
        )

    compiled = (host := Host("patterns")).compile(attend, dynamic=dynamic, fullgraph=True)
    for length in (7, 11):
        x = torch.randn(2, 3, length, 8)
        torch.testing.assert_close(compiled(x), attend(x))
    assert any("is causal" in remark.message for remark in host.remarks) == (name in CAUSAL)


def test_only_a_graph_that_makes_a_mask_is_retraced(monkeypatch):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask) + F.scaled_dot_product_attention(
            x, x, x, is_causal=True
        )

    monkeypatch.setattr("fxgraft.backend.retrace.run_pre_grad", None)
    inputs = torch.randn(2, 3, 7, 8), CAUSAL["tril"](7)
    torch.testing.assert_close(Host("patterns").compile(attend)(*inputs), attend(*inputs))
