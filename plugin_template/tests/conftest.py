import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this as it loads


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"
