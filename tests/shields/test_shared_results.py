import pytest

from support.shields import assert_mended, assert_right, on_buffers, slow


def test_a_clone_of_an_updated_cache():
    assert_mended(on_buffers("x[i[:3]] = y[:3]; return x.clone()"), "memory of its own")


@pytest.mark.parametrize(
    "code",
    [
        "h = x @ y; return h, h * torch.ones(20, 20)",
        "old = x[0] + torch.zeros(20); x.add_(1); return old, old[1:]",
        *slow(
            "return x + torch.zeros(20, 20)",
            "x[:3] = y[:3]; old = x.clone(); x.mul_(2); return old",
            "shift_into(y, x); return x.clone()",
        ),
    ],
)
def test_other_results_that_eager_keeps_apart(code):
    assert_right(on_buffers(code))


def test_equal_results_of_an_op_that_has_several():
    assert assert_right(on_buffers("return w.max(1).values, w.max(1).values", training=True))


def test_results_that_share_memory_in_eager_are_left_alone():
    assert not assert_right(on_buffers("x[i[:3]] = y[:3]; h = y @ w; return x, x[0], h, h.T"))
