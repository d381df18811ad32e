"""Where no fault's pattern is present, the shields change no code and say nothing."""

import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import fxgraft
from fxgraft.measure import peak_memory
from support.shields import shielded


def training_step(model, x, autocast=False):
    def run(compile_):
        with torch.autocast("cpu", enabled=autocast):
            out = compile_(model)(x)
        out.float().sum().backward()

    return run


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
    return training_step(layer, torch.randn(2, 8, 16), autocast=True)


def convolutions():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    return training_step(lambda x: layers(x).mean(1), torch.randn(2, 3, 8, 8))


def optimizer():
    weights = [nn.Parameter(torch.randn(4, 4)) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.randn(4, 4)
    adam = torch.optim.AdamW(weights, foreach=True)
    adam.step()
    return lambda compile_: compile_(lambda: adam.step())()


def decode(q, k, v, keys, values, at):
    keys.index_copy_(1, at, k)
    values[:, at] = v
    return (q @ keys.mT).softmax(-1) @ values, keys


def caches():
    return [*torch.randn(3, 2, 1, 64).clone(), *map(torch.clone, torch.randn(2, 2, 2048, 64))]


def decoder():
    return lambda compile_: compile_(decode)(*caches(), torch.tensor([5]))


@pytest.mark.parametrize("make", [transformer, convolutions, optimizer, decoder])
def test_the_generated_code_is_the_same(make):
    def code(**options):
        torch.compiler.reset()
        with fxgraft.record() as report:
            _, sources = run_and_get_code(make(), shielded(**options))
        assert not [remark for remark in report.remarks if remark.plugin == "shields"]
        return [re.sub(r"# AOT ID.*", "", source) for source in sources]

    assert code() == code(disable=["shields"]) != []


def test_a_decoder_that_writes_one_row_copies_no_cache():
    inputs, compiled = [*caches(), torch.tensor([5])], shielded()(decode)
    compiled(*inputs)
    assert peak_memory(lambda: compiled(*inputs)) < inputs[3].nbytes / 10
