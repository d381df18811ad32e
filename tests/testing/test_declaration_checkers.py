"""The checkers of options and observers."""

import dataclasses

import pytest

import fxgraft
from fxgraft.testing import Host, check_observer, check_options, plugin

HELP = {"help": "what it does"}


def declaring(kind, options=None, **field):
    fields = [("size", kind, dataclasses.field(**field))]
    schema = dataclasses.make_dataclass("Options", fields, frozen=True)
    return Host(plugin("mine", plugin_options=lambda: schema), options=options)


def test_sound_options_pass_and_are_returned_as_set():
    host = declaring(fxgraft.Bytes, {"mine.size": "1KiB"}, default=1, metadata=HELP)
    assert check_options(host).size == 1024


@pytest.mark.parametrize("name", ["chunking", "overlap", "patterns", "remat"])
def test_the_options_of_the_built_ins_pass(name):
    assert dataclasses.is_dataclass(check_options(Host(name)))


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (declaring(int, default=1), "has no help"),
        (declaring(int, default=None, metadata=HELP), "would refuse its default"),
        (declaring(fxgraft.Bytes, default="1MiB", metadata=HELP), "would give 1048576"),
        (declaring(list[int], default_factory=list, metadata=HELP), "is a list"),
        (Host("subclass"), "has no options"),
    ],
)
def test_wrong_options_are_caught(host, message):
    with pytest.raises(AssertionError, match=message):
        check_options(host)


def test_a_sound_observer_sees_every_status():
    seen = set()
    check_observer(Host(plugin("mine", observe_remark=lambda remark: seen.add(remark.status))))
    assert seen == {"applied", "declined", "failed", "info"}


@pytest.mark.parametrize(
    ("observer", "message"),
    [
        (lambda remark: remark.source.split(":")[1], "cannot take.*IndexError"),
        (lambda remark: {"applied": 1, "declined": 0}[remark.status], "cannot take.*KeyError"),
        (lambda remark: remark.data.clear(), "changes a remark's data"),
    ],
)
def test_a_wrong_observer_is_caught(observer, message):
    with pytest.raises(AssertionError, match=message):
        check_observer(Host(plugin("mine", observe_remark=observer)))
