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


def budget_of(options=None):
    return next((p.options for p in Host(options).plugins if p.name == "budget"), None)


@pytest.mark.parametrize(
    ("given", "advice"),
    [(24, "'24GiB'"), ("24", "'24GiB'"), (1.5, "'1.5GiB'"), (24576, "'24576MiB'"), (0.4, "'40%'")],
)
def test_a_bare_number_too_small_for_bytes_is_refused_with_its_likely_unit(given, advice):
    with pytest.raises(OptionError, match=f"budget.peak.*{advice}"):
        Host({"budget.peak": given})


@pytest.mark.parametrize(
    ("given", "peak", "share"),
    [
        ("24GiB", 24 << 30, None),
        ("24Gi", 24 << 30, None),
        (1 << 20, 1 << 20, None),
        ("24B", 24, None),
        ("64KiB", 65536, None),
        ("MIN", "min", 0),
        (" Min ", "min", 0),
        (" 40 % ", "40 %", 0.4),
    ],
)
def test_a_budget_is_read_as_typed_and_survives_being_passed_on(given, peak, share):
    options = budget_of({"budget.peak": given})
    assert (options.peak, options.share) == (peak, share)
    assert budget_of(Host({"budget.peak": given}).compile_options()) == options


@pytest.mark.parametrize("none", [None, "None", "none", "null"])
def test_none_is_the_default_and_turns_no_plugin_on(none, monkeypatch):
    assert budget_of({"budget.peak": none}) is None
    assert budget_of({"budget.peak": none, "enable": "budget"}).share == 0  # the smallest plan
    assert read({f"acme.{name}": none for name in ("count", "mode", "names")}) == Options()
    assert host(dict.fromkeys(("disable", "verify", "inductor"), none)).options.disable == ()
    assert read({"acme.label": none}).label == (none or "")
    monkeypatch.setenv("FXGRAFT_OPTIONS", "budget.peak=1GiB")
    assert budget_of({"budget.peak": none}) is None


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"lazy": True}, r"Did you mean 'enable'.*\['lazy'\]"),
        ({"Lazy": "on"}, r"Did you mean 'enable'.*\['lazy'\]"),
        ({"lazy.enabled": True}, r"Did you mean 'enable'.*\['lazy'\]"),
        ({"chunking": False}, r"Did you mean 'disable'.*\['chunking'\]"),
        ({"budget": "24GiB"}, "Did you mean 'budget.peak'"),
        ({"peak": "24GiB"}, "Did you mean 'budget.peak'"),
        ({"budget_peak": "24GiB"}, "Did you mean 'budget.peak'"),
        ({"BUDGET.PEAK": "24GiB"}, "Did you mean 'budget.peak'"),
        ({"enable": "LAZY"}, "Did you mean 'lazy'"),
    ],
)
def test_a_guess_at_how_to_turn_a_plugin_on_is_told_the_way(options, advice):
    with pytest.raises(OptionError, match=advice):
        Host(options)


@pytest.mark.parametrize(
    "text",
    [
        "disable=remat, acme.names=a, acme.count=2, disable=overlap, acme.names=b, acme.count=3",
        "disable=none disable=remat disable=overlap,remat acme.names=a,b acme.count=3",
        "disable=['remat', 'overlap'] acme.names=\"a\",\"b\" acme.count=3",
        '{"disable": "remat", "acme": {"names": ["a"], "count": 2}, '
        '"disable": ["overlap"], "acme": {"names": "b", "count": 3}}',
    ],
)
def test_a_repeated_list_adds_up_and_any_other_option_takes_its_last_value(monkeypatch, text):
    monkeypatch.setenv("FXGRAFT_OPTIONS", text)
    assert read() == Options(names=("a", "b"), count=3)
    assert host().options.disable == ("remat", "overlap")


def test_each_repeated_enable_counts(monkeypatch):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "enable=lazy,enable=budget,inductor.dce=0,inductor.dce=1")
    assert {"lazy", "budget"} <= {plugin.name for plugin in Host().plugins}
    assert Host().options.inductor == {"dce": "1"}


def test_no_option_is_dropped_in_silence_beside_only():
    assert budget_of({"budget.peak": "1GiB", "only": ["chunking"]}).peak == 1 << 30
    with pytest.warns(UserWarning, match="ignores the options of 'chunking'"):
        assert Host({"chunking.chunk_bytes": "1MiB", "only": []}).plugins == []


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["budget", "chunking"])
def test_a_plugin_passed_by_hand_takes_the_options_of_the_one_that_it_replaces(name):
    mine = plugin(name, plugin_options=lambda: Options)
    [used] = Host({"only": [], "plugins": [mine], f"{name}.count": 3}).plugins
    assert used.options == Options(count=3)
