"""Whatever is done to lazy logits gives what plain ones give."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxgraft
from fxgraft_lazy.record import needed
from support.lazy import V, is_lazy, lazy_linear, loss_of, operands, same_as_plain

USES = {}


def use(computed_for):
    """``computed_for`` lists the ops that need the logits whole."""
    return lambda function: USES.setdefault(function.__name__, (function, computed_for))[0]


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Unread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return torch.ones(())

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.mark_dirty(z)
        return z.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@use([])
def metadata(z, y, x, w):
    return z.shape, z.stride(), len(z), z.requires_grad, z.is_leaf, z.grad_fn is None, z.nbytes


@use([])
def a_loss_and_a_metric(z, y, x, w):
    loss, accuracy = loss_of(z, y), (z.argmax(-1) == y).float().mean()
    (loss / 4).backward()
    return f"{loss:.3f}" == f"{loss.item():.3f}", float(loss.detach()), accuracy, z.detach().std()


@use([])
def backward_by_function(z, y, x, w):
    torch.autograd.backward([loss_of(z, y)])


@use([])
def two_backwards(z, y, x, w):
    loss_of(z, y).backward(retain_graph=True)
    return torch.autograd.grad(z.square().mean(), w)


@use([])
def a_tensor_like_it(z, y, x, w):
    made = z.new_zeros(3), y.to(z), torch.ones(2).type_as(z)
    assert not any(map(is_lazy, made))
    return made


@use([])
def writes_through_views(z, y, x, w):
    first, before = z[0], z.sum()
    z[:, :, :5] = -3.0
    first.mul_(x[0, 0, 0])
    z.div_(2)
    (loss_of(z, y) + before + first.mean()).backward()


@use([])
def masks(z, y, x, w):
    keep = y > 30
    picked = (3 * torch.tanh(z.double() / 3))[:, 1:].reshape(-1, V)[keep[:, 1:].flatten()]
    loss = (
        F.cross_entropy(z[keep], y[keep]) + picked.square().mean() + z[:, y[0] % 8, :].exp().mean()
    )
    (loss + z.detach()[z.argmax(-1) > 40].sum() + z[y < 0].sum()).backward()


@use([])
def a_mask_after_a_temperature_in_place(z, y, x, w):
    shifted = z[:, 1:]
    z.view(-1, V).div_(0.7)
    F.cross_entropy(shifted[y[:, 1:] > 30], y[:, 1:][y[:, 1:] > 30]).backward()


@use([])
def overwritten_operands(z, y, x, w):
    weights = torch.ones(V)
    loss = F.cross_entropy(z.flatten(0, 1), y.flatten(), weights.clone())
    scaled = (z.detach() * weights).sum()
    y.data = y.flip(0)
    weights.zero_()
    return loss, scaled


@use([])
def under_other_modes(z, y, x, w):
    with torch.no_grad():
        constant = z.amax(-1, keepdim=True)
    with torch.inference_mode():
        metric = z.mean()
    with torch.autocast("cpu", torch.bfloat16):
        narrow = z @ w
    (z * constant).mean().backward()
    return metric, narrow.dtype == torch.bfloat16, constant.requires_grad


@use(["tolist"])
def read_after_a_fused_step(z, y, x, w):
    loss_of(z, y).backward()
    torch.optim.AdamW([x, w], lr=1, fused=True).step()
    return z.mean(), z


@use(["pow"])
def a_custom_function(z, y, x, w):
    (Cubed.apply(z * 0.5).mean() + loss_of(z, y)).backward()


@use(["pow"])
def a_custom_function_and_then_its_gradient(z, y, x, w):
    loss, seen = Cubed.apply(z).mean() + loss_of(z, y), []
    [gradient] = torch.autograd.grad(loss, z, retain_graph=True)
    z.retain_grad(), z.register_hook(seen.append)
    loss.backward()
    return gradient, z.grad, sum(seen), copy.deepcopy(z.detach())


@use([])
def a_custom_function_that_returns_its_input(z, y, x, w):
    loss_of(Reversed.apply(z), y).backward()


@use(["cos"])
def a_custom_function_that_reads_it_only_in_the_backward(z, y, x, w):
    Unread.apply(z.div_(3)).backward()


@use(["mul_"])
def a_custom_function_that_writes_to_it(z, y, x, w):
    Doubled.apply(z)
    loss_of(z, y).backward()


@use([])
def a_hook_after_the_loss(z, y, x, w):
    loss = loss_of(z, y)
    z.register_hook(lambda gradient: gradient.clamp(min=-0.01))
    loss.backward()


@use(["tolist"])
def retain_grad(z, y, x, w):
    z.retain_grad()
    loss_of(z, y).backward()
    return z.grad


@use(["tolist"])
def its_gradient_after_the_loss_was_read(z, y, x, w):
    loss = loss_of(z, y)
    return loss.item(), torch.autograd.grad(loss, [z, w])


@use(["NllLossBackward0"])
def a_gradient_penalty(z, y, x, w):
    [gradient] = torch.autograd.grad(loss_of(z, y), x, create_graph=True)
    gradient.square().sum().backward()


@use([])
def a_backward_from_it(z, y, x, w):
    z.backward(torch.rand(z.shape))


@use(["dropout"])
def random_ops(z, y, x, w):
    before = torch.rand(2)
    loss_of(F.dropout(z), y).backward()
    return before, torch.multinomial(z[0].softmax(-1), 1), torch.rand(2)


@use(["numpy"])
def numpy_shares_its_memory(z, y, x, w):
    view = z[1]
    z.detach().numpy()[1, 2] = 7
    return view


@use(["__repr__"])
def printing(z, y, x, w):
    return repr(z).partition("grad_fn")[0] == repr(F.linear(x, w)).partition("grad_fn")[0]


@use(["__reduce_ex__"])
def pickling(z, y, x, w):
    restored = pickle.loads(pickle.dumps(z.detach()))
    torch.save(z, file := io.BytesIO())
    return restored, type(restored) is torch.Tensor, torch.load(io.BytesIO(file.getvalue()))


@use(["__deepcopy__"])
def deepcopy(z, y, x, w):
    return copy.deepcopy({"logits": z.detach()})


@use(["copy_"])
def writes_to_a_real_tensor(z, y, x, w):
    total, buffer = torch.zeros(()), torch.zeros(z.shape)
    total += z.detach().mean()
    return total, buffer.copy_(z)


@use(["transpose_"])
def a_change_of_shape_in_place(z, y, x, w):
    z.transpose_(0, 1)
    return z


@use([])
def a_checkpoint_around_the_loss(z, y, x, w):
    checkpoint(lambda z: loss_of(z, y).exp(), z, use_reentrant=False).backward()


@use([])
def a_checkpoint_around_the_head_that_starts_again_from_a_real_node(z, y, x, w):
    linear = lazy_linear if is_lazy(z) else F.linear
    step = lambda x: loss_of(linear(x, w), y) + x.sin().mean()  # noqa: E731
    checkpoint(step, x, use_reentrant=False).backward()


@use(["flatten"])
def a_reentrant_checkpoint(z, y, x, w):
    checkpoint(lambda z: loss_of(z, y), z, use_reentrant=True).backward()


@use(["the forward of a custom Function"])
def a_reentrant_checkpoint_around_the_head(z, y, x, w):
    linear = lazy_linear if is_lazy(z) else F.linear
    checkpoint(lambda x: loss_of(linear(x, w), y), x, use_reentrant=True).backward()


@use([])
def a_write_through_the_data_of_an_inference_tensor(z, y, x, w):
    with torch.inference_mode():
        mean = z.mean()
    return mean.data.mul_(2), mean


@use(["aten.sin.default"])
def an_op_from_cpp(z, y, x, w):
    with torch._C.DisableTorchFunctionSubclass():
        sine = z.sin()
    (sine.mean() + loss_of(z, y)).backward()


@use([])
def another_thread(z, y, x, w):
    thread = threading.Thread(target=loss_of(z, y).backward)
    thread.start(), thread.join()


@pytest.mark.parametrize("name", USES)
def test_a_use_gives_what_a_plain_tensor_gives(name):
    function, computed_for = USES[name]
    assert same_as_plain(function) == computed_for


def test_the_remark_names_the_op_and_the_line():
    z = lazy_linear(*operands()[:2])
    with fxgraft.record() as report:
        line = inspect.currentframe().f_lineno + 1
        z.tolist(), z.tolist()
    [remark] = report.remarks
    assert "for tolist" in remark.message and remark.source == f"{__file__}:{line}"
    assert not is_lazy(z) and type(z * 2) is torch.Tensor


def test_an_error_is_eagers_and_loses_nothing():
    def wrong(z, y, x, w):
        with pytest.raises(RuntimeError, match="is invalid for input of size"):
            z.view(7)
        return z

    same_as_plain(wrong)


def test_a_raw_pointer_is_an_error_in_cpp_and_the_computed_one_in_python():
    z = lazy_linear(*operands()[:2]).detach()
    with pytest.raises((RuntimeError, BufferError), match="data pointer"):
        torch._C._to_dlpack(z)
    assert z.data_ptr() and torch.equal(torch.from_dlpack(z), z)


@pytest.mark.parametrize("keep", ["nothing", "losses", "a total", "an average of logits"])
def test_what_a_loop_keeps_does_not_hold_each_steps_weights(keep):
    x, w, y = operands()
    snapshots, kept, total = [], [], 0
    gc.disable()  # nothing may wait for a collection
    try:
        with torch.compiler.set_stance("force_eager"), torch.set_grad_enabled(keep == "nothing"):
            for _ in range(100):
                z = lazy_linear(x, w)
                snapshots.append(weakref.ref(needed([z._value.entry])[1].snapshot.tensor))
                assert snapshots[-1]().shape == w.shape
                if keep == "nothing":
                    loss_of(z, y).backward()
                elif keep == "losses":
                    kept.append(loss_of(z, y))
                else:
                    total = total + (loss_of(z, y) if keep == "a total" else z)
    finally:
        gc.enable()
    assert sum(snapshot() is not None for snapshot in snapshots) <= 10
