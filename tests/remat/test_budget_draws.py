"""Under ``activation_memory_budget``, the backward sees the forward's random draws."""

import uuid
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fxgraft

ROWS, WIDTH = 256, 64
STATE_BYTES = torch.get_rng_state().numel()


@pytest.fixture(autouse=True)
def whole_steps():
    """These graphs are partitioned by autograd, unlike the others in this folder."""


@torch.library.custom_op("budget_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


@torch.library.custom_op("budget_test::two_noises", mutates_args=())
def two_noises(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.rand_like(x), torch.rand_like(x)


@torch.library.custom_op("budget_test::fill_with_noise", mutates_args=("x",))
def fill_with_noise(x: torch.Tensor) -> None:
    x.uniform_()


@torch.library.custom_op("budget_test::noise_from_two_generators", mutates_args=())
def noise_from_two_generators(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x) - torch.rand(x.shape, device="cpu").to(x.device)


noise_from_two_generators.register_fake(torch.empty_like)
noise.register_fake(lambda x: torch.empty_like(x))
two_noises.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def filled(h):
    scale = h.detach().clone()
    fill_with_noise(scale)
    return h * scale


def attention(h):
    # Only the values come from h, so the result is linear in it.
    values = h.view(4, 1, -1, WIDTH)
    zeros = torch.zeros_like(values)
    return F.scaled_dot_product_attention(zeros, zeros, values, dropout_p=0.5).view_as(h)


def in_checkpoint(draw, **options):
    return lambda h: checkpoint(draw, h, use_reentrant=False, **options)


def saving_draws():
    def policy(ctx, op, *args, **kwargs):
        is_draw = torch.Tag.nondeterministic_seeded in op.tags
        return CheckpointPolicy.MUST_SAVE if is_draw else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def between_checkpoints(h):
    scale = checkpoint(lambda h: torch.poisson(torch.ones_like(h)), h, use_reentrant=False)
    return checkpoint(torch.mul, h, scale, use_reentrant=False)


def in_cond(h):
    blank = h.detach()
    return h * torch.cond(blank.sum() > 0, torch.rand_like, torch.randn_like, (blank,))


@torch.compiler.nested_compile_region
def nested_dropout(h):
    return F.dropout(h)


# For given random numbers, each is linear in its input.
DRAWS = {
    "dropout": F.dropout,
    "two dropouts": lambda h: F.dropout(h) - F.dropout(h.t()).t(),
    "rand": lambda h: h * torch.rand(h.shape),
    "randn": lambda h: h * torch.randn_like(h),
    "randint": lambda h: h * torch.randint(0, 5, h.shape),
    "bernoulli": lambda h: h * torch.bernoulli(h.detach().sigmoid()),
    "bernoulli_": lambda h: h * torch.empty_like(h).bernoulli_(0.5),
    "exponential_": lambda h: h * torch.empty_like(h).exponential_(),
    "randperm": lambda h: h * torch.randperm(WIDTH),
    "multinomial": lambda h: h * torch.multinomial(h.detach().softmax(-1), 1),
    "attention": attention,
    "custom op": lambda h: h * noise(h.detach().t().sin()).t(),
    "custom op with two results": lambda h: h * torch.sub(*two_noises(h.detach())),
    "custom op in place": filled,
    "checkpoint": in_checkpoint(F.dropout),
    "custom op in a checkpoint": in_checkpoint(lambda h: h * noise(h.detach())),
    "checkpoint that saves draws": in_checkpoint(F.dropout, context_fn=saving_draws),
    "two checkpoints": lambda h: in_checkpoint(F.dropout)(in_checkpoint(F.dropout)(h)),
    "between checkpoints": between_checkpoints,
    "cond": in_cond,
    "nested region": lambda h: nested_dropout(h).clone() * nested_dropout(torch.ones_like(h)),
}
QUICK = {
    ("dropout", 0, False),
    ("dropout", 0.3, False),
    ("dropout", 0.3, True),
    ("checkpoint", 0.3, False),
    ("custom op in place", 0, False),
}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.thorough)
    for name in DRAWS
    for budget in (0, 0.3, 0.9)
    for case in [(name, budget, False), (name, budget, True)]
]


def budget_of(budget):
    return torch._functorch.config.patch(activation_memory_budget=budget)


def inputs(rows=ROWS):
    return torch.randn(rows, 8, requires_grad=True), torch.randn(8, WIDTH, requires_grad=True)


def after_matmul(draw):
    return lambda x, w: draw(x @ w)


def assert_same_draw(function, x, *others):
    """For a function that is linear in x, <x, its gradient> is <the result, the upstream one>.

    That holds only if both passes used the same random numbers, whichever those were.
    """
    result = function(x, *others)
    upstream = result.detach().sign()
    (gradient,) = torch.autograd.grad(result, x, upstream)
    assert result.abs().sum() > 0
    torch.testing.assert_close((x * gradient).sum(), (result * upstream).sum(), rtol=1e-4, atol=0)


def seeded_step(function, arguments):
    torch.manual_seed(7)
    result = function(*arguments)
    between = torch.rand(3)
    return result, torch.autograd.grad(result.sum(), arguments), between, torch.rand(3)


def remarks_of(report):
    return [remark for remark in report.remarks if remark.plugin == "remat"]


def compiled(function, **options):
    options |= {"on_error": "raise"}
    return torch.compile(function, backend="fxgraft", fullgraph=True, options=options)


@pytest.mark.parametrize(("name", "budget", "fallback_random"), CASES)
def test_the_backward_sees_the_forwards_draw(name, budget, fallback_random):
    function = compiled(after_matmul(DRAWS[name]), inductor={"fallback_random": fallback_random})
    with budget_of(budget):
        assert_same_draw(function, *inputs())
        assert_same_draw(function, *inputs())


@pytest.mark.parametrize("budget", [0, pytest.param(0.5, marks=pytest.mark.thorough)])
def test_with_fallback_random_all_is_as_in_eager_and_later_draws_too(budget):
    def function(x, w):
        h = F.dropout((x @ w).t(), 0.2).t().tanh()
        h = (h * noise(h.detach().t()).t()).sin()
        return F.dropout(h * torch.randn_like(h)).square()

    arguments = inputs()
    with budget_of(budget):
        got = seeded_step(compiled(function, inductor={"fallback_random": True}), arguments)
    torch.testing.assert_close(got, seeded_step(function, arguments), rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0, pytest.param(0.3, marks=pytest.mark.thorough)])
def test_a_custom_op_is_replayed_from_the_generators_of_its_device_and_of_the_cpu(budget):
    def function(x, w):
        h = x @ w
        return h * noise_from_two_generators(h.detach()) * noise_from_two_generators(h.detach())

    arguments = inputs()
    with budget_of(budget), fxgraft.record() as report:
        got = seeded_step(compiled(function), arguments), torch.rand(3, device="cpu")
    assert [remark.data["replayed"] for remark in remarks_of(report)] == [2]
    expected = seeded_step(function, arguments), torch.rand(3, device="cpu")
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


def test_each_backward_of_a_custom_op_sees_the_draw_of_its_own_forward():
    function, arguments = after_matmul(DRAWS["custom op"]), inputs()

    def gradients(function):
        torch.manual_seed(7)
        first, second = (function(*arguments).sum() for _ in range(2))
        return [
            torch.autograd.grad(y, arguments, retain_graph=True) for y in (first, second, first)
        ]

    with budget_of(0):
        torch.testing.assert_close(gradients(compiled(function)), gradients(function))


def masked_attention(h):
    """A GPU's kernel needs the rows of a mask aligned, and these have an odd length."""
    values = h[:252].view(4, 1, -1, WIDTH)
    zeros, mask = torch.zeros_like(values), h.detach()[:63, :63].sin()
    return F.scaled_dot_product_attention(zeros, zeros, values, mask, dropout_p=0.5)


def transposed_attention(h):
    """Inductor would skip the copy, and give the kernel values whose rows have gaps."""
    values = (2 * h.view(4, 1, -1, WIDTH).mT).contiguous()
    zeros = torch.zeros_like(values)
    return F.scaled_dot_product_attention(zeros, zeros, values, dropout_p=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("draw", "budget"),
    [
        pytest.param(attention, 0, id="attention under a budget"),
        pytest.param(in_checkpoint(attention), 1.0, id="attention in a checkpoint"),
        pytest.param(in_checkpoint(masked_attention), 1.0, id="with a mask"),
        pytest.param(transposed_attention, 0, id="with transposed values"),
        pytest.param(F.dropout, 0, id="dropout"),
        pytest.param(DRAWS["custom op"], 0, id="custom op"),
    ],
)
def test_a_replayed_draw_follows_manual_seed_and_an_outer_checkpoint(draw, budget):
    function, arguments = compiled(after_matmul(draw)), inputs()
    with budget_of(budget):
        assert_same_draw(partial(checkpoint, function, use_reentrant=False), *arguments)
        first, second = (seeded_step(function, arguments) for _ in range(2))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("generates_code", [False, True])
def test_a_replayed_draw_reads_its_input_in_eagers_layout(generates_code, dynamic, request):
    def draw(h):
        return h * torch.poisson(h.detach().t().sigmoid().contiguous()).t()

    if not generates_code:
        request.getfixturevalue("no_codegen")
    function, arguments = after_matmul(in_checkpoint(draw)), inputs()
    call = torch.compile(function, backend="fxgraft", dynamic=dynamic)
    got, expected = (seeded_step(f, arguments) for f in (call, function))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["custom op with two results", "custom op in place"])
def test_a_graph_with_no_matmul(name):
    with budget_of(0.3):
        assert_same_draw(compiled(lambda x: DRAWS[name](x * 2)), inputs()[0])


@pytest.mark.thorough
@pytest.mark.parametrize("fallback_random", [False, True])
@pytest.mark.parametrize("budget", [0, 0.5])
def test_dynamic_shapes(budget, fallback_random):
    function = after_matmul(lambda h: F.dropout(h.t()).t() * noise(h.detach()))
    options = {"inductor": {"fallback_random": fallback_random}}
    function = torch.compile(function, backend="fxgraft", dynamic=True, options=options)
    with budget_of(budget):
        assert_same_draw(function, *inputs())
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_draw(function, *inputs(rows=100))


@pytest.mark.thorough
@pytest.mark.parametrize("fallback_random", [False, True])
@pytest.mark.parametrize("name", ["dropout", "custom op"])
def test_the_cpp_wrapper_which_cannot_replay(name, fallback_random):
    settings = {"cpp_wrapper": True, "fallback_random": fallback_random}
    with budget_of(0):
        assert_same_draw(compiled(after_matmul(DRAWS[name]), inductor=settings), *inputs())


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="this torch has no budget for a region",
)
@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("dropout", 0.0),
        pytest.param("dropout", 0.3, marks=pytest.mark.thorough),
        pytest.param("custom op", 0.0, marks=pytest.mark.thorough),
        pytest.param("multinomial", 0.0, marks=pytest.mark.thorough),
    ],
)
def test_the_budget_of_a_region(name, budget):
    def function(x, w):
        with torch.autograd.graph.region_activation_memory_budget(budget):
            return DRAWS[name](x @ w)

    assert_same_draw(compiled(function), *inputs())


def test_aggressive_recomputation_has_the_same_fault_with_no_budget():
    with torch._functorch.config.patch(aggressive_recomputation=True):
        assert_same_draw(compiled(after_matmul(F.dropout)), *inputs())


@pytest.mark.parametrize("fallback_random", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_verify_accepts_the_pass(fallback_random):
    function = after_matmul(lambda h: F.dropout(h) * noise(h.detach()))
    function = compiled(function, verify=True, inductor={"fallback_random": fallback_random})
    with budget_of(0), fxgraft.record() as report:
        assert_same_draw(function, *inputs())
    assert [remark.status for remark in remarks_of(report)] == ["applied"]


def saved_bytes(function, arguments):
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*arguments)
    return sum(saved.values())


@pytest.mark.parametrize(("budget", "extra"), [(0, STATE_BYTES), (0.3, 2 * 8)])
def test_two_dropouts_cost_one_generator_state_or_a_seed_each(budget, extra):
    def function(x, w):
        return F.dropout(F.dropout(x @ w) @ w.t())

    with budget_of(budget):
        inductors = saved_bytes(torch.compile(function), inputs())
        assert 0 < saved_bytes(compiled(function), inputs()) <= inductors + extra


def test_a_draw_that_cannot_be_replayed_is_reported():
    with budget_of(0), fxgraft.record() as report:
        compiled(after_matmul(filled))(*inputs())
    (declined,) = (remark for remark in remarks_of(report) if remark.status == "declined")
    assert "cannot be replayed" in declined.message
    assert "test_budget_draws.py" in declined.source


@pytest.mark.parametrize(
    ("budget", "function"),
    [(1.0, after_matmul(F.dropout)), (0, lambda x, w: x @ w + torch.rand(WIDTH))],
    ids=["no budget", "a draw that the backward does not read"],
)
def test_nothing_changes_where_nothing_is_at_risk(budget, function):
    arguments = inputs()
    with budget_of(budget), fxgraft.record() as report:
        got = seeded_step(compiled(function), arguments)
        expected = seeded_step(torch.compile(function), arguments)
    assert not remarks_of(report)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.thorough
def test_a_chunked_loss_stays_chunked_and_right():
    def loss(x, w, labels):
        return F.cross_entropy(F.dropout(x) @ w, labels)

    arguments = (torch.randn(ROWS, 8, requires_grad=True), torch.randn(8, 4096, requires_grad=True))
    labels = torch.randint(4096, (ROWS,))
    options = {"chunking.chunk_bytes": "256KiB", "inductor": {"fallback_random": True}}
    function = compiled(loss, **options)
    with budget_of(0), fxgraft.record() as report:
        got = seeded_step(lambda x, w: function(x, w, labels), arguments)
    assert {r.plugin for r in report.remarks if r.status == "applied"} >= {"chunking", "remat"}
    torch.testing.assert_close(got, seeded_step(lambda x, w: loss(x, w, labels), arguments))


def test_the_caches_bring_back_no_unshielded_graph(graph_caches):
    function = after_matmul(F.dropout)

    def run(budget, **options):
        torch.compiler.reset()
        with budget_of(budget), fxgraft.record() as report:
            if options:
                seeded_step(compiled(function, **options), inputs())
            else:
                assert_same_draw(compiled(function), *inputs())
        return [remark.cached for remark in remarks_of(report)]

    with torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        assert run(0, disable=["remat"]) == []
        assert run(1.0) == []
        assert run(0) == [False]
        assert run(0) == [True]
