"""A user whose logits are stored whole hears of it, once."""

import uuid

import pytest
import torch
import torch.nn.functional as F

from fxgraft_chunking import advice

pytestmark = pytest.mark.usefixtures("no_codegen")
LEAVE = "logits of 32.0 MiB (33554432 bytes) leave a compiled graph"
PROGRAMS = {
    "returned": (lambda x, w, z, y: x @ w.T, LEAVE),
    "scaled and returned": (lambda x, w, z, y: (x @ w.T).tanh() / 3, LEAVE),
    "returned beside the loss": (lambda x, w, z, y: (F.cross_entropy(z := x @ w.T, y), z), LEAVE),
    "taken": (lambda x, w, z, y: F.cross_entropy(z, y), LEAVE.replace("leave", "enter")),
    "kept inside": (lambda x, w, z, y: F.cross_entropy(x @ w.T, y), None),
    "small": (lambda x, w, z, y: x[:64] @ w.T, None),
    "a large input of another kind": (lambda x, w, z, y: z.square().mean(), None),
}


@pytest.fixture
def heard(caplog, monkeypatch):
    def run(name, times=1, **options):
        monkeypatch.setattr(advice, "_has_spoken", False)
        caplog.clear()
        x, w, z = (torch.randn(s, requires_grad=True) for s in ((1024, 8), (8192, 8), (1024, 8192)))
        for _ in range(times):
            torch.compiler.reset()
            compiled = torch.compile(PROGRAMS[name][0], backend="fxgraft", options=options)
            compiled(x, w, z, torch.randint(8192, (1024,)))
        return [r.getMessage() for r in caplog.records if (r.name, r.levelname) == WARNING]

    return run


WARNING = ("fxgraft", "WARNING")


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_line_gives_the_bytes_and_the_option(name, heard):
    lines, expected = heard(name, times=2), PROGRAMS[name][1]
    assert len(lines) == bool(expected)
    assert all(expected in line and '"enable": ["lazy"]' in line for line in lines)


@pytest.mark.parametrize("options", [{"chunking.advice": False}, {"enable": ["lazy"]}])
def test_it_is_silent_if_asked_and_if_lazy_is_on(options, heard):
    assert heard("taken", **options) == heard("returned beside the loss", **options) == []


def test_a_compile_from_the_cache_says_it_too(heard, graph_caches):
    fresh = {"chunking.chunk_bytes": 2**20 + uuid.uuid4().int % 2**20}
    assert heard("returned", **fresh) == heard("returned", **fresh) != []
