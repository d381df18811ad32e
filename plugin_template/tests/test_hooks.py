"""Each hook on an isolated host. Only the last test needs a C++ compiler."""

import pytest
import torch
import torch.nn.functional as F

from fxgraft import testing
from fxgraft_acme import ops

NAME = "acme"


class Block(torch.nn.Module):
    """A norm as a model spells it, which is not quite as the pattern does."""

    def __init__(self, width=24):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        h = self.linear(x)
        variance = h.float().pow(2).mean(-1, keepdim=True)
        return x + self.weight * (h.float() * torch.rsqrt(variance + 1e-2)).to(h.dtype)


@pytest.fixture
def host(fxgraft_host):
    return fxgraft_host(NAME)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_norm_is_replaced_with_the_same_values_and_gradients(host, device, dtype, dynamic):
    x = torch.randn(3, 5, 24, device=device, dtype=dtype, requires_grad=True)
    [remark] = testing.check_rewrite(host, Block().to(device, dtype), x, dynamic=dynamic)
    assert remark.data["pattern"] == "rms_norm" and remark.source.startswith(__file__)


def test_the_backward_calls_the_backward_op(host):
    gm = host.trace(Block(), torch.randn(5, 24), stage="post_grad", phase="backward")
    assert "fxgraft_acme.rms_norm_backward" in gm.code and "rsqrt" not in gm.code


def test_a_weight_that_broadcasts_is_left_alone(host):
    block = Block()
    block.weight = torch.nn.Parameter(torch.randn(5, 1))
    [remark] = host.run(host.trace(block, torch.randn(5, 24), stage="pre_grad"), "pre_grad")
    assert remark.status == "declined" and "must be a vector" in remark.message


def test_max_width_leaves_wider_norms_alone(fxgraft_host):
    host = fxgraft_host(NAME, options={f"{NAME}.max_width": 16})
    assert testing.check_options(host).max_width == 16
    testing.check_rewrite(host, Block(16), torch.randn(5, 16))
    assert "fxgraft_acme" not in host.trace(Block(24), torch.randn(5, 24)).code
    assert any("over max_width" in remark.message for remark in host.remarks)


@pytest.mark.parametrize("check", [testing.check_scale_rule, testing.check_chunk_rule])
def test_the_rules_hold(host, check):
    # Equal sizes, so that a rule which confuses two dimensions cannot hide behind a shape error.
    grad, x, weight = torch.randn(4, 4, 4), torch.randn(4, 4, 4), torch.randn(4)
    check(host, ops.rms_norm, x, weight, 1e-2)
    check(host, ops.rms_norm_backward, grad, x, weight, 1e-2)


def test_a_loss_that_holds_the_op_is_chunked(fxgraft_host):
    def loss(x, head, weight, labels):
        return F.cross_entropy(ops.rms_norm(x @ head.T, weight, 1e-6), labels)

    host = fxgraft_host(NAME, "chunking", options={"chunking.chunk_bytes": "8KiB"})
    floats = [torch.randn(shape, requires_grad=True) for shape in [(64, 8), (200, 8), (200,)]]
    remarks = testing.check_rewrite(host, loss, *floats, torch.randint(200, (64,)))
    assert [r.data["strategy"] for r in remarks if r.plugin == "chunking"] == ["deferred scale"]


def test_torch_compile_finds_the_installed_plugin(fxgraft_report, device):
    block, x = Block().to(device), torch.randn(5, 24, device=device)
    outcomes = []
    for model in (torch.compile(block, backend="fxgraft"), block):
        out = model(x)
        outcomes.append((out, torch.autograd.grad(out.square().sum(), list(block.parameters()))))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert (NAME, "applied") in [(r.plugin, r.status) for r in fxgraft_report.remarks]
