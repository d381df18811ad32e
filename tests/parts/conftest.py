import pytest

from fxgraft.backend.parts import fitting


@pytest.fixture(params=["as pieces", "within the graph"])
def either_way(request, monkeypatch):
    if request.param == "within the graph":
        monkeypatch.setattr(fitting, "why_whole", lambda *_: "the test says so")
