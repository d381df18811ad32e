import pytest
import torch
import torch.nn.functional as F

from support.shields import assert_mended, assert_right

pytestmark = pytest.mark.usefixtures("graph_caches")


def adam(p, m, v, t):
    t.add_(1)
    n = t.item()
    p.addcdiv_(m, (v / (1 - 0.9**n)).sqrt() + 1e-3, value=-0.1 / (1 - 0.5**n))


def six_steps(compile_):
    state, step = [*torch.rand(3, 3).clone().unbind(), torch.zeros(())], compile_(adam)
    state = [tensor.clone() for tensor in state]
    return [step(*state) or state[0].clone() for _ in range(6)]


@pytest.mark.seam
def test_each_step_of_a_hand_written_adam_has_its_own_count():
    assert_mended(six_steps, "cache is not used")


def scheduled(fn):
    def program(compile_):
        x, compiled = torch.randn(4, 4), compile_(fn)
        return [compiled(x, s) for s in (0.5, 0.25, 2.0, 1.5)]

    return program


def test_a_float_that_is_an_operand_and_a_parameter():
    assert assert_right(scheduled(lambda x, s: F.rms_norm(x * s, (4,), eps=s + 1e-3)))


def test_where_the_environment_forces_the_cache_on(monkeypatch):
    setting = torch._functorch.config._config["enable_autograd_cache"]
    monkeypatch.setattr(setting, "env_value_force", True)
    assert_right(scheduled(lambda x, s: (x * s).clamp(max=s)))


def test_a_float_in_plain_arithmetic_keeps_the_cache():
    assert not assert_right(scheduled(lambda x, s: x * (1 - s) + s**2))
