"""Where ``layers`` cuts a model, and when it is on."""

import pytest
import torch
from torch import nn

from fxgraft.host.host import Host as RealHost
from fxgraft.testing import Host
from support.layers import WIDTH, Layer, counts


def cut(model, *shape):
    host, x = Host("layers"), torch.randn(*shape)
    torch.testing.assert_close(host.compile(model)(x), model(x))
    return host.remarks


def shared(remarks):
    return [remark.data["modules"] for remark in remarks if "modules" in remark.data]


def test_a_flat_list_is_cut_where_the_least_crosses():
    blocks = [(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)) for _ in range(5)]
    assert counts(cut(nn.Sequential(*sum(blocks, ())), 4, WIDTH)) == [(5, 2)]


def test_stages_that_differ_are_cut_inside():
    def stage(width):
        layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3)]
        return nn.Sequential(nn.Linear(width // 2, width), *layers)

    remarks = cut(nn.Sequential(stage(8), stage(16), nn.Linear(16, 2)), 4, 4)
    assert shared(remarks) == [["0.1", "0.2", "0.3"], ["1.1", "1.2", "1.3"]]


def test_what_lies_between_layers_joins_them():
    layers = [Layer() for _ in range(5)]

    def model(x):
        for layer in layers:
            x = (x + layer(x)).sin()
        return x

    assert counts(cut(model, 4, WIDTH)) == [(6, 4)]


def test_a_model_with_no_repeated_layer_is_left_whole():
    assert not cut(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), 4, 4)


@pytest.mark.parametrize(
    ("options", "is_on"),
    [
        ({}, False),
        ({"enable": ["lazy"]}, False),
        ({"enable": ["layers"]}, True),
        ({"budget.peak": "1GiB"}, True),
        ({"budget.peak": "1GiB", "disable": ["layers"]}, False),
        ({"budget.peak": "1GiB", "only": ["remat"]}, False),
    ],
)
def test_a_budget_turns_it_on(options, is_on):
    assert ("layers" in [plugin.name for plugin in RealHost(options).plugins]) == is_on
