"""A chunked function that was saved in one process runs in another, which compiles nothing."""

import uuid

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not hasattr(torch.compiler, "load_compiled_function"), reason="this torch saves no functions"
)

LOSS = """
    import sys, torch, torch.nn.functional as F

    def loss(x, w, y):
        z = x @ w.T
        return F.cross_entropy(z, y), z

    torch.manual_seed(0)
    x, w = torch.randn(64, 8, requires_grad=True), torch.randn(512, 8, requires_grad=True)
    inputs = x, w, torch.randint(512, (64,))
    options = {"chunking.chunk_bytes": "16KiB"}

    def check(fn):
        with torch.profiler.profile() as profiled:
            fn(*inputs)
        assert "fxgraft_chunking::loop" in {event.name for event in profiled.events()}
        for use in (lambda value, z: value * 0.25, lambda value, z: value + z.square().mean()):
            got, expected = (torch.autograd.grad(use(*f(*inputs)), (x, w)) for f in (fn, loss))
            torch.testing.assert_close(got, expected)
"""
AOT = """
    torch._dynamo.config.enable_aot_compile = True
    if sys.argv[1] == "save":
        compiled = torch.compile(loss, backend="fxgraft", fullgraph=True, options=options)
        check(fn := compiled.aot_compile((inputs, {})))
        fn.save_compiled_function(sys.argv[2])
    else:
        with open(sys.argv[2], "rb") as file:
            check(torch.compiler.load_compiled_function(file))
"""
PRECOMPILE = """
    torch._dynamo.config.caching_precompile = True
    compiled = torch.compile(loss, backend="fxgraft", fullgraph=True, options=options)
    with torch.compiler.set_stance("default" if sys.argv[1] == "save" else "fail_on_recompile"):
        check(compiled)
    torch.compiler.save_cache_artifacts()  # the entry is complete only after the backward
"""


@pytest.mark.parametrize(
    "script", [AOT, pytest.param(PRECOMPILE, marks=pytest.mark.thorough)], ids=["aot", "precompile"]
)
def test_a_saved_loss_that_returns_its_logits_loads_with_no_import(script, site, tmp_path):
    # A precompile is found by the function's text, and must not come from an earlier run.
    script = LOSS.replace("w.T", f"w.T  # {uuid.uuid4()}") + script + "    print('as eager')"
    for mode in ("save", "load"):
        assert site.run(script, mode, str(tmp_path / "loss")).endswith("as eager\n")


IN_PARTS = """
    import sys, torch
    from fxgraft.measure import peak_memory

    def loss(x, w):
        return (torch.nn.functional.gelu(x @ w.T) @ w).square().mean()

    torch.manual_seed(0)
    inputs = torch.randn(2048, 8), torch.randn(1024, 8, requires_grad=True)
    options = {"budget.peak": "8MiB"}

    def check(fn):
        step = lambda fn: torch.autograd.grad(fn(*inputs), inputs[1])
        torch.testing.assert_close(step(fn), step(loss), rtol=1e-3, atol=1e-3)
        assert peak_memory(lambda: step(fn)) <= 8 << 20
"""


def test_a_saved_function_has_its_parts(site, tmp_path):
    for mode in ("save", "load"):
        script = IN_PARTS + AOT + "    print('it fits')"
        assert site.run(script, mode, str(tmp_path / "loss")).endswith("it fits\n")
