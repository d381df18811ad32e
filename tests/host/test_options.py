import enum
from dataclasses import dataclass
from typing import Literal

import pytest

import fxgraft
from fxgraft import OptionError
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.testing import plugin


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass(frozen=True)
class Options:
    size: fxgraft.Bytes | None = None
    count: int = 1
    ratio: float = 0.5
    fast: bool = False
    label: str = ""
    mode: Literal["eager", "lazy"] = "eager"
    colour: Colour = Colour.RED
    names: tuple[str, ...] = ()

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("count must not be negative")


def host(options=None):
    return Host({"plugins": [plugin("acme", plugin_options=lambda: Options)]} | (options or {}))


def read(options=None):
    return next(p.options for p in host(options).plugins if p.name == "acme")


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("size", 1 << 20, 1 << 20),
        ("size", 1e6, 10**6),
        ("size", "64MiB", 64 << 20),
        ("size", " 64 mb ", 64 * 10**6),
        ("size", "1.5k", 1536),
        ("size", "None", None),
        ("count", " 12", 12),
        ("ratio", 2, 2.0),
        ("ratio", "1e-3", 0.001),
        ("fast", "TRUE", True),
        ("fast", "off", False),
        ("mode", "Lazy", "lazy"),
        ("colour", "blue", Colour.BLUE),
        ("names", "a , b,", ("a", "b")),
        ("names", ["a"], ("a",)),
    ],
)
def test_values_are_converted_as_people_type_them(name, given, expected):
    value = getattr(read({f"acme.{name}": given}), name)
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"acme.cuont": 1}, r"'acme.cuont'\. Did you mean 'acme.count'"),
        ({"acne.count": 1}, r"'acne.count'\. Did you mean 'acme.count'"),
        ({"chunk_bytes": 1}, r"'chunk_bytes'\. Did you mean 'chunking.chunk_bytes'"),
        ({"on_eror": "raise"}, r"'on_eror'\. Did you mean 'on_error'"),
        ({"max_autotune": True}, r"'max_autotune'.*under 'inductor'"),
        ({"on_error": "rase"}, r"'rase' for option 'on_error'.*Did you mean 'raise'"),
        ({"acme.size": "lots"}, r"'lots' for option 'acme.size'.*'1MiB'"),
        ({"acme.size": "3 MiBs"}, r"'acme.size'.*unit 'mibs'"),
        ({"acme.size": True}, r"True for option 'acme.size'"),
        ({"acme.size": -5}, r"-5 for option 'acme.size'"),
        ({"acme.count": 1.5}, r"'acme.count'.*whole number"),
        ({"acme.count": -1}, r"acme.count=-1.*must not be negative"),
        ({"acme.ratio": "nan"}, r"'acme.ratio'.*a number"),
        ({"acme.fast": "maybe"}, r"'acme.fast'.*true or false"),
        ({"acme.label": 3}, r"'acme.label'.*a string"),
        ({"chunking.chunk_bytes": 0}, r"chunking.chunk_bytes=0.*positive"),
        ({"inductor": 3}, r"'inductor'.*a dict"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_choice(options, expected):
    with pytest.raises(OptionError, match=expected):
        host(options)


def test_options_may_sit_in_a_dict_under_the_plugins_name():
    assert read({"acme": {"count": 3}, "acme.fast": 1}) == Options(count=3, fast=True)


@pytest.mark.parametrize(
    "text",
    [
        "acme.size=64 mb,acme.names=a,b,on_error=raise",
        "  acme.size = 64MB ; acme.names = a , b ; on_error = RAISE ;\n",
        "acme.size='64MB' acme.names=a,b on_error=raise",
        '{"acme.size": "64MB", "acme.names": ["a", "b"], "on_error": "raise"}',
    ],
)
def test_the_environment_sets_options(monkeypatch, text):
    monkeypatch.setenv("FXGRAFT_OPTIONS", text)
    assert read() == Options(size=64 * 10**6, names=("a", "b"))
    assert host().options.on_error == "raise"


@pytest.mark.parametrize("given", [{"acme.count": 3}, {"acme": {"count": 3}}])
def test_options_in_code_win_over_the_environment(monkeypatch, given):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "acme.count=2, acme.fast=yes")
    assert read(given) == Options(count=3, fast=True)


@pytest.mark.parametrize("text", ["chunking", "{oops", "acme.cuont=1"])
def test_a_mistake_in_the_environment_says_that_it_is_there(monkeypatch, text):
    monkeypatch.setenv("FXGRAFT_OPTIONS", text)
    with pytest.raises(OptionError, match="FXGRAFT_OPTIONS"):
        host()


@pytest.mark.parametrize("depth", [300, 900, 20_000])
@pytest.mark.parametrize("name", ["disable", "verify", "on_error", "inductor", "chunking.strategy"])
def test_deep_json_in_the_environment_is_refused_in_one_short_line(monkeypatch, name, depth):
    monkeypatch.setenv("FXGRAFT_OPTIONS", f'{{"{name}": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(OptionError, match="FXGRAFT_OPTIONS") as raised:
        Host()
    assert len(str(raised.value)) < 400 and "\n" not in str(raised.value)
