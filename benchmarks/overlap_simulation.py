"""SIMULATED: what the cost model expects of overlap at 8 and 512 ranks. Nothing is run or timed.

    python benchmarks/overlap_simulation.py

One training step of 32 transformer layers (width 4096, feed-forward 14336, bf16), whose weights
are gathered in the forward and again in the backward, and whose gradients are reduce-scattered.
"""

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.measure import MIB

ops = torch.ops._c10d_functional
LAYERS, WIDTH, HIDDEN, HEAD, SEQUENCE = 32, 4096, 14336, 128, 2048
DEVICE = {"tflops": 600, "memory_gb_s": 3000}
LINKS = {
    8: {"bandwidth_gb_s": 300, "latency_us": 20},
    512: {"bandwidth_gb_s": 40, "latency_us": 500},
}


class ShardedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shard, ranks):
        ctx.save_for_backward(x, shard)
        ctx.ranks = ranks
        return x @ ops.wait_tensor(ops.all_gather_into_tensor(shard, ranks, "world")).T

    @staticmethod
    def backward(ctx, grad):
        x, shard = ctx.saved_tensors
        grad_x = grad @ ops.wait_tensor(ops.all_gather_into_tensor(shard, ctx.ranks, "world"))
        scatter = ops.reduce_scatter_tensor(grad.T @ x, "avg", ctx.ranks, "world")
        return grad_x, ops.wait_tensor(scatter), None


def training_step(ranks, tokens):
    def step(h, layers):
        for qkv, out, up, down in layers:
            heads = ShardedLinear.apply(F.rms_norm(h, [WIDTH]), qkv, ranks)
            q, k, v = heads.view(-1, SEQUENCE, 3, WIDTH // HEAD, HEAD).permute(2, 0, 3, 1, 4)
            mixed = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
            h = h + ShardedLinear.apply(mixed.transpose(1, 2).reshape(h.shape), out, ranks)
            gate, value = ShardedLinear.apply(F.rms_norm(h, [WIDTH]), up, ranks).chunk(2, -1)
            h = h + ShardedLinear.apply(F.silu(gate) * value, down, ranks)
        return torch.autograd.grad(h.sum(), [shard for layer in layers for shard in layer])

    def tensor(rows, columns):
        return torch.empty(rows, columns, dtype=torch.bfloat16, device="meta", requires_grad=True)

    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    layers = [[tensor(rows // ranks, columns) for rows, columns in shapes] for _ in range(LAYERS)]
    tracer = make_fx(step, select_decomp_table(), tracing_mode="fake")
    gm = tracer(tensor(tokens, WIDTH), layers)
    gm.graph.eliminate_dead_code()
    return gm


def main():
    print("SIMULATED with the cost model; times in ms")
    print("ranks  tokens   step before  after  ratio   exposed before  after   extra MiB")
    for ranks, link in LINKS.items():
        for tokens in (8192, 32768):
            host = Host({"only": ["overlap"], "overlap": DEVICE | link, "on_error": "raise"})
            Pipeline(host).run(Site("schedule", "inference"), training_step(ranks, tokens))
            (remark,) = host.journal.remarks
            before, after = (remark.data["timeline"][when] for when in ("before", "after"))
            print(
                f"{ranks:5} {tokens:7} {before['total_us'] / 1e3:13.0f} "
                f"{after['total_us'] / 1e3:6.0f} {after['total_us'] / before['total_us']:6.2f} "
                f"{before['exposed_us'] / 1e3:16.0f} {after['exposed_us'] / 1e3:6.0f} "
                f"{remark.data['extra_bytes'] / MIB:11.0f}"
            )


if __name__ == "__main__":
    main()
