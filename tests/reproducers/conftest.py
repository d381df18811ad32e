import pytest

PLUGIN = """
    import dataclasses, torch, fxgraft
    from fxgraft.explain.listing import lines
    from fxgraft.graph.frozen import Freezer

    SEEN = []
    MENDED = False

    @dataclasses.dataclass(frozen=True)
    class Options:
        stage: str = "post_grad"
        silent: bool = False

    @fxgraft.hookimpl
    def plugin_options():
        return Options

    def run(gm, ctx):
        sines = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
        if MENDED or not sines:
            return False
        SEEN.append(lines(Freezer()(gm)))
        sines[0].target = torch.ops.aten.cos.default
        if not ctx.options.silent:
            raise KeyError("halfway")

    @fxgraft.hookimpl
    def graph_passes(options):
        return [fxgraft.Pass("swap", run, options.stage)]
"""


@pytest.fixture
def faulty(site):
    site.install("faulty", PLUGIN)
    return __import__("plugin_faulty")
