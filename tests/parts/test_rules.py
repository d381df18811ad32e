"""Each rule that lets an op run on some of its rows, against torch's own samples of that op."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft.testing import Host, check_chunk_rule
from support.op_infos import op_infos

aten = torch.ops.aten
FUNCTIONAL = """conv1d conv2d conv3d conv_transpose2d max_pool2d max_pool3d avg_pool2d avg_pool3d
adaptive_avg_pool2d adaptive_max_pool2d interpolate pad layer_norm
instance_norm embedding glu grid_sample nll_loss unfold scaled_dot_product_attention"""
OTHERS = """fft.rfft2 fft.irfft2 fft.fft cumsum gather index_add index_select stack transpose t
baddbmm cdist scatter_add tril"""
NAMES = [*(f"nn.functional.{name}" for name in FUNCTIONAL.split()), *OTHERS.split()]
LEFT_OUT = (aten.view, aten._unsafe_view, aten.empty, aten.expand, aten.detach, aten.clone)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in LEFT_OUT and not op._schema.is_mutable:
            self.found.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NAMES)
def test_the_parts_of_each_sample_join_to_the_whole(name):
    host, accepted = Host("chunking"), set()
    for info in (info for info in op_infos() if info.name == name):
        samples = [
            s for s in info.sample_inputs("cpu", torch.float64) if not s.kwargs.get("dropout_p")
        ]
        for sample in itertools.islice(samples, 0, None, max(1, len(samples) // 6)):
            with Calls() as calls:
                info(sample.input, *sample.args, **sample.kwargs)
            for op, args, kwargs in calls.found:
                answers = check_chunk_rule(host, op, *args, kwargs=kwargs, must_accept=False)
                accepted |= {op for answer in answers if answer.accepted}
    assert accepted


@pytest.mark.parametrize("op", [aten.pixel_shuffle.default, aten.pixel_unshuffle.default])
def test_a_shuffle_of_pixels_is_split_by_samples_alone(op):
    """torch's samples of it have a batch of one."""
    answers = check_chunk_rule(Host("chunking"), op, torch.randn(3, 8, 4, 4), 2)
    assert [answer.accepted for answer in answers] == [True, False, False, False]
