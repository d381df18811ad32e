"""CPU seconds for the test kit's checkers: the first call of each, and the best of later ones.

python benchmarks/testing_kit.py
"""

import time

import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fxgraft import testing
from fxgraft.testing import Host

LATER_CALLS = 3
X = torch.randn(32, 32)
WEIGHTS = [torch.randn(32, 32, requires_grad=True) for _ in range(3)]
PAIR = TwoTensor(X, -X).requires_grad_()
MM = torch.ops.aten.mm.default


def layer(x, weight):
    return F.gelu(torch.add(x @ weight, x, alpha=2)).sin()


def step(x):
    for weight in WEIGHTS:
        x = checkpoint(lambda x, w: (x @ w).sin().cos(), x, weight, use_reentrant=False)
    return torch.autograd.grad(x.sum(), WEIGHTS)


CHECKS = {
    "check_scale_rule": lambda: testing.check_scale_rule(Host("chunking"), MM, X, X),
    "check_chunk_rule": lambda: testing.check_chunk_rule(Host("chunking"), MM, X, X),
    "check_rewrite": lambda: testing.check_rewrite(Host("patterns"), layer, X, WEIGHTS[0]),
    "check_regions": lambda: testing.check_regions(Host("overlap"), layer, X, WEIGHTS[0]),
    "check_wrapper": lambda: testing.check_wrapper(Host("subclass"), lambda x: x.sin(), PAIR),
    "check_remat": lambda: testing.check_remat(Host("remat"), step, X),
}


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}; Python and the imports took {time.process_time():.1f} s")
    print(f"{'checker':18} first  later")
    for name, check in CHECKS.items():
        first = seconds(check)
        print(f"{name:18} {first:5.2f}  {min(seconds(check) for _ in range(LATER_CALLS)):5.2f}")


if __name__ == "__main__":
    main()
