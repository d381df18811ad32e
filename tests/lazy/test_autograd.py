"""Lazy tensors have eager's autograd graph, and computing them later changes nothing in it."""

import copy
import io
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import fxgraft
from cases import lazy_traps
from fxgraft_lazy import program
from support.lazy import V, is_lazy, lazy_linear, loss_of, operands, plain, same_as_plain

pytestmark = pytest.mark.usefixtures("no_codegen")


@pytest.mark.parametrize("name", lazy_traps.TRAPS)
def test_a_trap(name):
    trap, head = lazy_traps.TRAPS[name], lazy_traps.plain_head
    ours = torch.compile(head, backend="fxgraft", options=lazy_traps.OPTIONS)
    with fxgraft.record() as report:
        found = trap(ours, *lazy_traps.inputs())
    assert any((r.plugin, r.status) == ("lazy", "applied") for r in report.remarks)
    torch.testing.assert_close(found, trap(head, *lazy_traps.inputs()), rtol=1e-4, atol=1e-5)


USES = {}


def use(function):
    return USES.setdefault(function.__name__, function)


def error_of(function):
    with pytest.raises((RuntimeError, IndexError)) as raised:
        function()
    return list(str(raised.value)[:40].encode())


@use
def the_nodes_are_eagers_before_and_after_a_read(z, y, x, w):
    loss = loss_of(z, y)
    node = loss.grad_fn
    loss.item()
    assert loss.grad_fn is node and node.name() == "NllLossBackward0"
    assert node.next_functions[0][0].name() == "LogSoftmaxBackward0"
    assert repr(loss).endswith("grad_fn=<NllLossBackward0>)")
    return node._saved_self


@use
def a_hook_that_is_added_after_the_loss_was_read(z, y, x, w):
    loss = loss_of(z, y)
    loss.item()
    doubled = 2 * loss
    z.register_hook(lambda gradient: gradient.clamp(min=-0.01))
    doubled.backward()


@use
def hooks_that_read_their_gradient(z, y, x, w):
    seen, total = [], z.logsumexp(-1)
    for tensor in (z, total):
        tensor.register_hook(lambda g: seen.append((g.norm().item(), torch.tensor(g.numpy()))))
    total.square().mean().backward()
    return seen


@use
def a_hook_on_several_tensors(z, y, x, w):
    seen, total, unused = [], z.logsumexp(-1), z.mean()
    torch.autograd.graph.register_multi_grad_hook((total, unused, x), seen.extend)
    total.mean().backward()
    return seen


@use
def a_hook_on_a_weight_that_reads_the_logits(z, y, x, w):
    w.register_hook(lambda gradient: gradient * z.detach().std())
    loss_of(z, y).backward()
    assert type(w.grad) is torch.Tensor


@use
def gradients_that_eager_keeps_apart(z, y, x, w):
    first, second = (torch.zeros((), requires_grad=True) for _ in range(2))
    biases = [torch.zeros(V, requires_grad=True) for _ in range(2)]
    for _ in range(2):
        (loss_of(z + biases[0] + biases[1], y) + first + second).backward(retain_graph=True)
    return first.grad, second.grad, [bias.grad for bias in biases]


@use
def a_gradient_that_a_hook_keeps_is_not_accumulated_into(z, y, x, w):
    seen, scale = [], torch.ones((), requires_grad=True)
    (loss := loss_of(z, y) + scale).register_hook(seen.append)
    for _ in range(2):
        (3 * loss).backward(retain_graph=True)
    return seen, scale.grad


@use
def results_that_are_equal_share_no_memory(z, y, x, w):
    first, second = z.detach().mean(-1), z.detach().mean(-1)
    first.tolist()
    first += 1
    return first, second


@use
def a_backward_for_some_inputs(z, y, x, w):
    total = z.logsumexp(-1)
    total.mean().backward(inputs=[w, total])
    return total.grad


@use
def a_second_backward_without_retain_graph(z, y, x, w):
    (loss := loss_of(z, y)).backward()
    return error_of(loss.backward)


@use
def a_write_to_what_autograd_saved(z, y, x, w):
    loss = z.square().mean()
    with torch.inference_mode():
        z.flatten().mul_(2)
    return error_of(loss.backward), loss


@use
def a_label_that_is_out_of_range(z, y, x, w):
    return error_of(lambda: loss_of(z, y + V)), error_of(lambda: z.gather(-1, -1 - y[..., None]))


@use
def a_hessian_vector_product(z, y, x, w):
    [gradient] = torch.autograd.grad(loss_of(z, y), z, create_graph=True)
    return torch.autograd.grad(gradient, (z, w), torch.rand(z.shape))


@use
def batched_gradients(z, y, x, w):
    return torch.autograd.grad(z.logsumexp(-1).mean(-1), w, torch.eye(3), is_grads_batched=True)


@use
def functorch(z, y, x, w):
    mapped = torch.vmap(torch.logsumexp, (0, None))(z, -1)
    (mapped.mean() + loss_of(z, y)).backward()
    return torch.func.grad(lambda z: loss_of(z, y))(z.detach())


@use
def forward_mode(z, y, x, w):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(torch.ones(()), torch.ones(()))
        return tuple(forward_ad.unpack_dual(loss_of(z * scale, y)))


@use
def anomaly_detection(z, y, x, w):
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        loss_of(z, y).backward()


@use
def saved_tensors_on_the_cpu(z, y, x, w):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(z, y)
    loss.backward()


@use
def saved_tensors_in_a_file(z, y, x, w):
    def pack(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.getvalue()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda b: torch.load(io.BytesIO(b))):
        loss = loss_of(z, y)
    loss.backward()


@use
def a_selective_checkpoint(z, y, x, w):
    def policy(ctx, op, *args, **kwargs):
        is_kept = op is torch.ops.aten._log_softmax.default
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
    checkpoint(loss_of, z, y, use_reentrant=False, context_fn=contexts).backward()


@use
def a_checkpoint_that_starts_again_from_a_maximum(z, y, x, w):
    peak = lambda z: (z + torch.zeros(V)).max(-1).values  # noqa: E731
    checkpoint(peak, z, use_reentrant=False).mean().backward()


@use
def logits_that_are_computed_between_a_checkpoints_two_forwards(z, y, x, w):
    scale = torch.ones(V, requires_grad=True)
    loss = checkpoint(lambda z: loss_of(z * scale, y), z, use_reentrant=False)
    z.tolist()
    loss.backward()
    return scale.grad


@use
def data_in_both_directions(z, y, x, w):
    holder, parameter = torch.zeros(1), torch.nn.Parameter(z.detach().mean((0, 1)))
    holder.data = z.detach()[0]
    loss = loss_of(z, y)
    loss.data = torch.tensor(5.0)
    z.data.mul_(2)
    (loss + parameter.square().sum()).backward()
    torch.optim.SGD([parameter], lr=0.1).step()
    return holder, loss, copy.deepcopy([parameter, z.detach()[1], z.detach()[2]])


@use
def a_default_device(z, y, x, w):
    with torch.device("cpu"):
        (loss := loss_of(z, y)).backward()
    with torch.device("meta"):
        return z.mean().item(), loss


@use
def a_backward_under_autocast(z, y, x, w):
    loss = loss_of(z, y)
    with torch.autocast("cpu", torch.bfloat16):
        return loss.item(), torch.autograd.grad(loss, z)


@use
def real_tensors_that_are_written_or_returned(z, y, x, w):
    total, row = x.sum(), x[0, 0, :1] * 2
    total += loss_of(z, y)
    spread = row.expand_as(z)
    assert row.type_as(z) is row and spread._base is row
    (total + (spread * z).mean()).backward()
    return total


@use
def lazy_indices(z, y, x, w):
    places = z.detach().argmax(-1)
    parts = torch.tensor_split(x, places.flatten()[:1] % 3)
    F.embedding(places, w, max_norm=None).sum().backward()
    return parts, z[torch.arange(3)[:, None], torch.arange(8), places]


@use
def another_subclass(z, y, x, w):
    class Marked(torch.Tensor):
        pass

    product = z * torch.ones(V).as_subclass(Marked)
    assert type(product) is type(z.as_subclass(Marked)) is Marked
    loss_of(product, y).backward()


@use
def torchscript(z, y, x, w):
    scripted = torch.jit.CompilationUnit("def f(z):\n    return (z.sin() * 2 + 1).mean()\n").f
    (scripted(z) + loss_of(z, y)).backward()


@use
def changes_of_state_in_place(z, y, x, w):
    loss, rows, holder = loss_of(z, y), z.logsumexp(-1), torch.empty(0)
    rows.detach_().unsqueeze_(0).requires_grad_()
    (loss + rows.square().mean()).backward()
    torch.add(z.detach(), 1, out=(out := z.detach() * 0))
    return rows.grad, out, holder.set_(z.detach()[1]), z.detach().view(torch.int32) >> 31


@pytest.mark.parametrize("name", USES)
def test_a_use_gives_what_a_plain_tensor_gives(name):
    same_as_plain(USES[name])


def seeding_a_compiled_backward(z, y, x, w):
    hidden = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")(x)
    hidden.backward(z.detach().softmax(-1) @ w.detach())
    w.t().backward(z.detach().flatten(0, 1)[:4] * 2)
    assert type(x.grad) is type(w.grad) is torch.Tensor


def counting_flops(z, y, x, w):
    with FlopCounterMode(display=False) as counter:
        (loss := loss_of(z, y)).backward()
    return loss, counter.get_total_flops()


def a_loss_of_another_backend_after_a_read(z, y, x, w):
    (total := z.logsumexp(-1)).tolist()
    torch.compile(lambda t: t.square().mean(), backend="aot_eager", fullgraph=True)(
        total
    ).backward()


@pytest.mark.parametrize(
    "use", [seeding_a_compiled_backward, counting_flops, a_loss_of_another_backend_after_a_read]
)
def test_a_use_beside_compiled_code(use):
    same_as_plain(use, compiled=True)


def test_a_custom_function_that_reads_nothing_gets_a_real_gradient_if_its_result_is_real():
    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t.contiguous() + 0)

        @staticmethod
        def backward(ctx, gradient):
            assert type(gradient) is torch.Tensor
            return gradient

    x, w, y = operands()
    with torch.compiler.set_stance("force_eager"):
        loss_of(lazy_linear(Probe.apply(x), w) * Probe.apply(w[:, 0]), y).backward()
    assert type(x.grad) is type(w.grad) is torch.Tensor


WRITES = {
    "in place": lambda t: t.detach().mul_(-3),
    "through data": lambda t: t.data.mul_(-3),
    "of the storage": lambda t: t.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_gradient_is_that_of_the_forwards_values(write, is_read):
    """Eager has saved the teacher's probabilities, and lazy must make them again."""

    def step(linear, change):
        x, w, _ = operands()
        teacher, mask, scale = operands(1)[1].detach(), torch.rand(V), torch.tensor(2.0)
        scale.requires_grad_()
        with torch.no_grad():
            targets = (linear(x, teacher) + mask).softmax(-1)
        loss = F.kl_div((linear(x, w) * scale).log_softmax(-1), targets, reduction="sum")
        assert not is_read or loss.item() > 0
        for tensor in (teacher, mask, x, w, scale):
            change(tensor)
        return plain((torch.autograd.grad(loss, (x, w, scale)), loss))

    with torch.compiler.set_stance("force_eager"):
        expected = step(F.linear, lambda tensor: None)
        torch.manual_seed(0)
        torch.testing.assert_close(step(lazy_linear, WRITES[write]), expected)


def one_loss(z, y):
    return loss_of(z, y) / 4


def with_a_learnt_temperature_and_a_metric(z, y):
    z.metric = z.softmax(-1).square().mean()
    return loss_of(z / torch.tensor(2.0, requires_grad=True), y)


def with_a_mask_after_a_soft_cap(z, y):
    return F.cross_entropy(z.tanh()[y > 10], y[y > 10])


def of_a_perplexity(z, y):
    return loss_of(z, y).exp()


@pytest.mark.parametrize(
    "loss",
    [
        one_loss,
        with_a_learnt_temperature_and_a_metric,
        with_a_mask_after_a_soft_cap,
        of_a_perplexity,
    ],
)
def test_a_loss_that_is_not_read_before_its_backward_takes_three_matmuls(loss, monkeypatch):
    ops, run = [], program.run

    def counting(entries, *args):
        ops.extend(entry.op for entry in entries)
        return run(entries, *args)

    monkeypatch.setattr(program, "run", counting)
    x, w, y = operands()
    with fxgraft.record() as report:
        (result := loss(z := lazy_linear(x, w), y)).backward()
    assert is_lazy(z) and not is_lazy(result) and ops.count(torch.ops.aten.mm.default) == 3
    [strategy] = [r.data["strategy"] for r in report.remarks if "strategy" in r.data]
    assert strategy in ("single pass", "deferred scale")
