"""Patterns, subclass wrappers and overlap, on whichever device there is, and on a simulated GPU."""

import pytest

from cases.device_checks import CHECKS
from support import simulated_gpu


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_built_in_applies_and_gives_eagers_values(name):
    assert name in CHECKS[name]()


def test_they_do_so_with_triton_kernels_too():
    pytest.importorskip("triton")
    applied = simulated_gpu.call("cases.device_checks:check_all", interpret=True)
    assert all(name in applied[name] for name in CHECKS), applied
