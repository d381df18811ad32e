import pytest
import torch


@pytest.fixture(autouse=True)
def whole_steps():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield
