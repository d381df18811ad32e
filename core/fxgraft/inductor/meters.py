"""Reads how many bytes of tensors a device holds, and how many it can hold.

CUDA's allocator keeps that count. torch has none for a CPU, so the first budget that needs one
compiles ``counter.cpp`` and puts it around torch's allocator.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxgraft.inductor import census

_USABLE = 0.95
"""Of what is free. No allocator packs tensors without gaps."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Lap(NamedTuple):
    """The bytes held now, and two limits of their peak since the last lap."""

    level: int
    least: int
    most: int


class Watch:
    """One reader's laps."""

    def __init__(self, meter: Meter) -> None:
        self._meter, level = meter, meter.poll()
        self.so_far = Lap(level, level, level)
        meter.watches.add(self)

    def lap(self) -> Lap:
        level = self._meter.poll()
        found, self.so_far = self.so_far, Lap(level, level, level)
        return found


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device, self.watches = device, weakref.WeakSet[Watch]()
        self.pauses, self._lock = 0, threading.RLock()

    def poll(self) -> int:
        with self._lock:
            level, least, most = self._read()
            for watch in self.watches:
                _, low, high = watch.so_far
                peaks = (low, high) if self.pauses else (max(low, least), max(high, most))
                watch.so_far = Lap(level, *(max(level, peak) for peak in peaks))
        return level

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Count these from now on, if they are older than the meter."""

    def room(self, total: float) -> tuple[int, int]:
        """What all tensors may take, at most ``total``, and what they take now."""
        raise NotImplementedError

    def _read(self) -> Lap:
        raise NotImplementedError


class _Cuda(Meter):
    """The peak is the user's to reset. Below its mark, only the bytes allocated bound a lap's."""

    _last = (0, 0, 0)

    def _read(self) -> Lap:
        found = torch.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]
        start, mark, made = self._last
        self._last = level, peak, now_made = found["current"], found["peak"], found["allocated"]
        if peak != mark:
            return Lap(level, peak, peak)
        return Lap(level, max(start, level), max(start, level, min(peak, start + now_made - made)))

    def room(self, total: float) -> tuple[int, int]:
        """What other processes and CUDA itself have taken is not free."""
        free, size = torch.cuda.mem_get_info(self.device)
        ours = free + torch.cuda.memory_reserved(self.device)
        ours = min(ours, int(size * torch.cuda.get_per_process_memory_fraction(self.device)))
        return int(_USABLE * min(total, ours)), self.poll()


class _Cpu(Meter):
    def __init__(self, device: torch.device, library: Any) -> None:
        super().__init__(device)
        self._library, self._results = library, (ctypes.c_int64 * 2)()
        self._foreign = weakref.WeakSet[torch.UntypedStorage]()
        """Storages that torch has not allocated, as those of a mapped file or of NumPy."""
        self._asked = 0

    def _read(self) -> Lap:
        self._library.lap(self._results)
        level, peak = self._results
        return Lap(level, peak, peak)

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            if not self._library.adopt(ctypes.c_void_p(storage._cdata)):
                self._foreign.add(storage)

    def room(self, total: float) -> tuple[int, int]:
        self._asked += 1
        if self._asked.bit_count() == 1:
            self.adopt(census.storages(census.tensors(), self.device))
        spans = {storage.data_ptr(): storage.nbytes() for storage in self._foreign}
        held = self.poll() + sum(spans.values())
        if total == math.inf:
            total = _USABLE * _cpu_room(held)
        return int(total), held


def _cpu_room(held: int) -> int:
    """The machine's, the container's or the process's limit, less what is not in tensors."""
    import resource

    page, statm = os.sysconf("SC_PAGE_SIZE"), Path("/proc/self/statm")
    mapped, resident, shared, *_ = map(int, statm.read_text().split() if statm.exists() else "000")
    texts = (path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists())
    limit = min([page * os.sysconf("SC_PHYS_PAGES"), *(int(t) for t in texts if t.isdecimal())])
    room = limit - max(0, page * (resident - shared) - held)
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return room
    return min(room, addresses - page * mapped + held)


_meters: dict[torch.device, Meter | None] = {}
_making = threading.Lock()


def meter_of(device: torch.device) -> Meter | None:
    """None if the device's memory cannot be read."""
    with _making:
        if device not in _meters:
            _meters[device] = _make(device)
    return _meters[device]


def _make(device: torch.device) -> Meter | None:
    if device.type == "cuda":
        return _Cuda(device) if torch.cuda.memory_stats_as_nested_dict(device) else None
    if device.type != "cpu":
        return None
    from torch._inductor.codecache import CppCodeCache

    class Cache(CppCodeCache):
        cpp_compile_command_flags = {"include_pytorch": True, "shared": True}  # noqa: RUF012

    # These come before the source, where a linker that drops unused libraries would drop it.
    flags = ["-Wl,--no-as-needed"] * (sys.platform == "linux") + ["-lc10"]
    try:
        source = Path(__file__).with_name("counter.cpp").read_text()
        library = Cache.load_async(source, extra_flags=flags)()
    except (RuntimeError, OSError):
        logging.getLogger("fxgraft").debug("cannot build the CPU's counter", exc_info=True)
        return None
    library.install.restype = library.adopt.restype = ctypes.c_bool
    return _Cpu(device, library) if library.install() else None


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """What a compile allocates for a moment says nothing of the steps that will follow."""
    meters = [meter for meter in list(_meters.values()) if meter]
    for meter in meters:
        meter.poll()
        meter.pauses += 1
    try:
        yield
    finally:
        for meter in meters:
            meter.poll()
            meter.pauses -= 1
