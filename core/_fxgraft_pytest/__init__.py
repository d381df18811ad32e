"""fxgraft's pytest fixtures.

pytest imports this in every run where fxgraft is installed. So it stands outside the package, and
loads neither that nor torch until a test asks for a fixture.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fxgraft import Report
    from fxgraft.testing import Host


@pytest.fixture
def fxgraft_host(monkeypatch: pytest.MonkeyPatch) -> Iterator[type[Host]]:
    """Makes isolated hosts: ``fxgraft_host(*plugins, options=None)``.

    The test starts with a fixed seed and with no earlier compile, and leaves neither behind.
    """
    import torch

    from fxgraft.testing import Host

    if "TORCH_TRACE" not in os.environ:
        # pytest captures torch's structured trace, and would bury a failure under its blank lines.
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)
    torch.compiler.reset()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield Host
    torch.compiler.reset()


@pytest.fixture
def fxgraft_report() -> Iterator[Report]:
    """The remarks of every compile in the test, those of ``torch.compile`` included."""
    import fxgraft

    with fxgraft.record() as report:
        yield report
