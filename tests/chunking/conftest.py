import pytest

from fxgraft_chunking import variants


@pytest.fixture
def unfused(monkeypatch):
    """Run loop bodies op by op, so that a test needs no C++ compiler."""
    monkeypatch.setattr(variants, "MAX_VARIANTS", 0)
    monkeypatch.setattr(variants, "_variants", {})
