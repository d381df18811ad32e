"""Small graphs and passes, for tests that need no ``torch.compile``."""

from torch.fx.experimental.proxy_tensor import make_fx


def trace(fn, *inputs, mode="fake"):
    """The ops of ``fn`` as written. Unlike ``Host.trace``, it costs no compile."""
    return make_fx(fn, tracing_mode=mode)(*inputs)


def retarget(old, new):
    """A pass body that swaps one op for another."""

    def run(gm, ctx):
        nodes = gm.graph.find_nodes(op="call_function", target=old)
        for node in nodes:
            node.target = new
        return bool(nodes)

    return run
