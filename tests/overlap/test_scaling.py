"""Work grows about linearly with the graph. Function calls are counted, since times would vary."""

import cProfile
import pstats

import pytest

from fxgraft.regions import collapse, expand
from support.overlap import detect, schedule, synthetic


def calls_made(run, gm):
    profile = cProfile.Profile()
    profile.runcall(run, gm)
    return pstats.Stats(profile).total_calls


def round_trip(gm):
    names = {node.name for node in gm.graph.nodes}
    assert len(collapse(gm, detect(gm))) >= len(names) // 9
    expand(gm)
    assert {node.name for node in gm.graph.nodes} == names


def scheduled(gm):
    assert [remark.status for remark in schedule(gm)] == ["applied"]


@pytest.mark.parametrize("shape", ["layers", "fan"])
def test_scheduling_is_near_linear(shape):
    scheduled(synthetic(shape, 50))
    small, large = (calls_made(scheduled, synthetic(shape, size)) for size in (200, 1600))
    assert large < 8 * 1.2 * small


def test_expanding_800_regions_is_linear():
    round_trip(synthetic("fan", 50))
    small, large = (calls_made(round_trip, synthetic("fan", 6 * count)) for count in (100, 800))
    assert large < 8 * 1.2 * small
