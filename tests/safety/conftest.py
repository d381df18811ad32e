import pytest
import torch

from fxgraft import testing


@pytest.fixture
def compile_all(request):
    """``torch.compile`` with every installed plugin. Code is generated if thorough or on a GPU."""

    def compile_(fn, options=None, **kwargs):
        options = {"on_error": "raise"} | (options or {})
        if request.config.getoption("thorough") or request.config.getoption("device") != "cpu":
            return torch.compile(fn, backend="fxgraft", options=options, **kwargs)
        return testing.Host(options={"only": None} | options).compile(fn, **kwargs)

    return compile_
