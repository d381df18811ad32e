"""``fastest`` times the ways once, leaves the default only for a clear gain, and repeats itself."""

import itertools
import json

import pytest
import torch

from fxgraft.inductor import onednn, timing
from fxgraft.inductor.kernels import fastest


class Machine:
    """A clock that only the ways move, so that no test depends on real time."""

    def __init__(self, folder):
        self.folder, self.now, self.calls = folder, 0.0, 0

    def choose(self, kind="work", **milliseconds):
        """As a new process would. A way's times are given as a number, or as an iterator."""
        timing._winners.clear()
        self.calls = 0
        return fastest(kind, {name: self._way(given) for name, given in milliseconds.items()})

    def _way(self, given):
        times = itertools.repeat(given) if isinstance(given, int | float) else given

        def way():
            self.now += next(times) / 1000
            self.calls += 1

        return way

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    found = Machine(tmp_path / "cache")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(found.folder))
    monkeypatch.setattr(timing, "perf_counter", lambda: found.now)
    monkeypatch.setattr(timing, "_winners", {})
    return found


@pytest.mark.parametrize(("other", "winner"), [(5, "other"), (9.5, "usual"), (12, "usual")])
def test_only_a_clear_gain_leaves_the_default(machine, other, winner):
    assert machine.choose(usual=10, other=other) == winner


def test_later_runs_repeat_the_choice_without_timing(machine):
    assert machine.choose(usual=10, other=5) == "other"
    assert machine.choose(usual=5, other=10) == "other" and not machine.calls
    assert machine.choose("other work", usual=5, other=10) == "usual"


def test_another_processor_is_timed_anew(machine, monkeypatch):
    machine.choose(usual=10, other=5)
    monkeypatch.setattr(timing, "_machine", lambda: "another")
    assert machine.choose(usual=5, other=10) == "usual"


def test_deterministic_algorithms_take_the_default_whatever_is_stored(machine, request):
    machine.choose(usual=10, other=5)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert machine.choose(usual=10, other=5) == "usual" and not machine.calls


def test_a_slow_start_and_bursts_of_load_do_not_change_the_choice(machine):
    bursts = itertools.chain([90, 30, 45, 21, 60], itertools.cycle([5, 25, 40]))
    assert machine.choose(usual=10, other=bursts) == "other"
    assert machine.choose(usual=10, other=20) == "other"


def test_a_choice_from_times_that_never_settle_is_not_stored(machine):
    assert machine.choose(usual=(10 * 1.1**n for n in itertools.count()), other=5) == "other"
    assert not machine.files()


DAMAGE = {
    "empty": b"",
    "binary": b"\xff\x00\xfe",
    "a list": b"[1]",
    "deep": b"[" * 100_000,
    "another version": b'{"version": 0, "winner": "other"}',
    "an unknown winner": b'{"version": 1, "winner": "gone"}',
    "a winner of another type": b'{"version": 1, "winner": []}',
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(machine, damage):
    machine.choose(usual=10, other=5)
    [file] = machine.files()
    file.write_bytes(DAMAGE[damage])
    assert machine.choose(usual=5, other=10) == "usual"
    assert json.loads(file.read_text())["version"] == timing.VERSION


def test_a_folder_that_cannot_be_written_does_no_harm(machine):
    machine.folder.write_text("a file where the folder should be")
    assert machine.choose(usual=10, other=5) == "other"


def test_nothing_is_stored_if_inductors_caches_are_off(machine):
    with torch._inductor.config.patch(force_disable_caches=True):
        assert machine.choose(usual=10, other=5) == "other"
    assert not machine.files()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("seconds", [-1, 1])
def test_outruns_blas_goes_by_the_clock(machine, monkeypatch, seconds):
    ticks = itertools.cycle([0, 2, 0, 2 + seconds])
    monkeypatch.setattr(timing, "_MOST_SECONDS", 100)
    monkeypatch.setattr(timing, "perf_counter", itertools.chain([0], ticks).__next__)
    assert onednn.outruns_blas() == (seconds < 0)
