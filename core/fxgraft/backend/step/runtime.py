"""Runs each call of a step with its share of the budget, and records the step for the next.

A step begins with a call when no other waits for its backward, and ends with the next backward.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxgraft.answers import Budget
from fxgraft.backend.callers import has_other_ranks, is_rehearsal, new_buckets
from fxgraft.backend.step import telling
from fxgraft.backend.step.forecast import Allotment, Allowance, Forecast
from fxgraft.backend.step.gauge import Gauge
from fxgraft.backend.step.pool import Choice, Pool
from fxgraft.backend.step.prospects import in_parts
from fxgraft.backend.step.records import Layout, Record, Site, Stretch
from fxgraft.backend.step.variants import Footprint, Variant
from fxgraft.backend.step.wishes import wishes
from fxgraft.backend.symbols import Numbers
from fxgraft.host.plans import Room
from fxgraft.inductor.meters import meter_of
from fxgraft.inductor.saved_tensors import backward_node

_MOST_RECORDS, _FORGOTTEN_AFTER = 4, 16
_MORE_ROOM = 1.03
_OF_A_BLOCK = 1 / 8
"""One of many blocks that takes more of the budget than this may come to need its parts."""
Key = tuple[torch.device, Budget]
_thread = threading.local()
_latest = weakref.WeakValueDictionary[Key, "Step"]()


def allowance_of(device: torch.device, budget: Budget) -> Allowance:
    if budget.total is None:
        return Allowance(budget)
    meter = meter_of(device)
    return Allowance(budget, *meter.room(budget.total)) if meter else Allowance(Budget())


def under_way(device: torch.device, budget: Budget) -> Step | None:
    """Autograd may run a backward on a thread of its own."""
    step = vars(_thread).get("steps", {}).get((device, budget))
    if _graph_task() != -1:
        step = step or _latest.get((device, budget))
        return step if step and step.calls else None
    return step if step and step.calls and step.calls[0].node() is not None else None


def run(pool: Pool, *args: Any) -> Any:
    """The compiled function of a graph under a budget."""
    if is_rehearsal():
        return pool.variants[0].run(*args)
    sizes, step = pool.admit(args), under_way(pool.device, pool.budget)
    is_hooked = pool.trains and bool(torch._C._autograd._top_saved_tensors_default_hooks(True))
    if is_hooked and _graph_task() != -1 and (choice := pool.last_pinned(sizes)):
        if step:
            step.repeat(pool, sizes)
        return pool.function(choice)(*args)
    site = Site(pool, pool.accumulates(args), is_hooked)
    if step is None:
        step = Step(site, sizes, args)
        if pool.trains:
            step.enter((pool.device, pool.budget))
    return step.run(site, sizes, args)


def _graph_task() -> int:
    return torch._C._current_graph_task_id()


@dataclass(eq=False)
class _Call:
    site: Site
    sizes: Numbers
    choice: Choice
    node: Callable[[], Any] = lambda: None
    """Its backward, while that can run."""
    is_repeated: bool = False
    is_done: bool = False


class Step:
    def __init__(self, site: Site, sizes: Numbers, args: Sequence[Any]) -> None:
        self.calls: list[_Call] = []
        self._stretches: list[Stretch] = []
        self._tasks: set[int] = set()
        pool = site.pool
        known = pool.records.get(site.accumulates) or pool.records.get(False, [])
        self._records = [r for r in known if r.idle < _FORGOTTEN_AFTER]
        if not self._records and (pool.is_whole or not pool.trains):
            self._records = pool.records[site.accumulates] = [Record(Layout.alone(site))]
        self._is_new = not any(sizes in record.samples for record in self._records)
        self._gauge = Gauge(pool, args, is_new=self._is_new)
        self._allowance = allowance_of(pool.device, pool.budget)
        if pool.trains and has_other_ranks():
            self._allowance = self._allowance._replace(buckets=new_buckets(), is_distributed=True)
        self._gauge.start()
        self._plan: Allotment | None = None
        self._leave: Callable[[], object] = lambda: None

    def enter(self, key: Key) -> None:
        """Become this thread's step, until the end."""
        steps = vars(_thread).setdefault("steps", {})
        _latest[key] = steps[key] = self
        own = weakref.ref(self)
        self._leave = lambda: steps.get(key) is own() and steps.pop(key)

    def run(self, site: Site, sizes: Numbers, args: Sequence[Any]) -> Any:
        pool, index = site.pool, len(self.calls)
        self._join_backward()
        self._begin(Stretch(index, "forward"))
        pinned = site.is_hooked and pool.pinned(sizes)
        choice = self._choose(site, sizes, args)
        self.calls.append(call := _Call(site, sizes, pinned or choice))
        if call.choice[0].is_apart:
            self._gauge.note_copies(index, args)
        first = torch.autograd._get_sequence_nr()
        outputs = pool.function(call.choice)(*args)
        if pool.learn(sizes) and self._records and index == 0:
            self._alarm_early(self._forecast(self._records[0], sizes))
        self._begin(Stretch(index, "after"))
        if pool.trains and (node := backward_node((*args, *outputs), first)) is not None:
            call.node = weakref.ref(node)
            node.register_prehook(functools.partial(_backward_begins, weakref.ref(self), index))
            if site.is_hooked:
                pool.pin(sizes, call.choice, node)
        return outputs

    def repeat(self, pool: Pool, sizes: Numbers) -> None:
        """A checkpoint runs one of the calls again."""
        self._join_backward()
        for index, call in reversed([*enumerate(self.calls)]):
            is_like = call.site.pool is pool and call.sizes == sizes and call.site.is_hooked
            if is_like and not call.is_repeated and call.node() is not None:
                call.is_repeated = True
                self._begin(Stretch(index, "repeat"))
                return

    def backward_begins(self, index: int) -> None:
        if index < len(self.calls) and not (call := self.calls[index]).is_done:
            self._join_backward()
            call.is_done = True
            self._gauge.backward_begins(index)
            self._begin(Stretch(index, "backward"))

    def _begin(self, stretch: Stretch) -> None:
        self._gauge.lap()
        self._stretches.append(stretch)

    def _join_backward(self) -> None:
        """A reentrant checkpoint runs one backward inside another. The step ends with the last."""
        if (task := _graph_task()) != -1 and task not in self._tasks:
            self._tasks.add(task)
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._backward_ends, task))

    def _choose(self, site: Site, sizes: Numbers, args: Sequence[Any]) -> Choice:
        pool, index = site.pool, len(self.calls)
        sites = (record.layout.sites[index : index + 1] for record in self._records)
        self._records = [r for r, at in zip(self._records, sites) if at and at[0].pool is pool]
        is_fresh = not self._records or (self._is_new and pool.scale(sizes) in pool.seen)
        if is_fresh and (pool.trains or index) and not site.is_hooked and self._may_settle(pool):
            pool.prepare(args)
        if not self._records:
            return self._smallest(site, sizes, args)
        if not self._holds(site, sizes):
            self._plan = self._planned(pool, sizes, args)
        assert self._plan is not None
        return self._plan.choices[index]

    def _may_settle(self, pool: Pool) -> bool:
        """A total is known only when the next step begins, with the optimizer's state."""
        return pool.budget.total is None and not (pool.is_whole and pool.budget == Budget())

    def _smallest(self, site: Site, sizes: Numbers, args: Sequence[Any]) -> Choice:
        """For a call that no record has foreseen."""
        pool, first = site.pool, site.pool.variants[0].trial.goal
        repeats = max(first.repeats, 1 + sum(call.site.pool is pool for call in self.calls))
        repeats *= pool.trains
        if (
            pool.may_grow
            and not pool.is_trifling
            and not any(v.is_least for v in pool.suited(sizes))
        ):
            pool.grow(Room(0, repeats), args)
        allowed = 0 if pool.budget.share else self._allowance.of(0, 0)
        left = allowed - (self._gauge.level() or 0) if allowed else math.inf

        def least() -> tuple[Variant, Footprint]:
            [options] = pool.form(sizes, site.accumulates, False).options
            return min(options, key=lambda o: (o[1].peak > left, o[1].peak + repeats * o[1].held))

        if pool.is_trifling:
            return (least()[0],)
        is_large = first.repeats <= 1 and pool.inductors(sizes).peak > allowed
        room = Room(0, first.repeats * is_large)
        is_block = first.repeats > 1 and least()[1].peak > _OF_A_BLOCK * allowed
        if is_block and (parted := in_parts(pool, sizes, Room(0, first.repeats))):
            pool.grow(parted, args)
        while (is_large or least()[1].peak > left) and (parted := in_parts(pool, sizes, room)):
            pool.grow(parted, args)
        return (least()[0],)

    def _holds(self, site: Site, sizes: Numbers) -> bool:
        """Whether the plan so far is good for this call."""
        plan, index = self._plan, len(self.calls)
        if plan is None or not any(plan.layout is record.layout for record in self._records):
            return False
        usable = site.pool.usable(sizes)
        if plan.sample.sizes[index] != sizes or not all(v in usable for v in plan.choices[index]):
            return False
        is_tight = plan.peak <= plan.allowed < plan.peak + self._drift(plan, index)
        return not is_tight and site.pool not in plan.wishing

    def _drift(self, plan: Allotment, index: int) -> int:
        level = self._gauge.level()
        return 0 if level is None else level - plan.start_of(index)

    def _planned(self, pool: Pool, sizes: Numbers, args: Sequence[Any]) -> Allotment:
        first = self.calls[0].sizes if self.calls else sizes
        record = self._records[0]
        if len(self._records) > 1:  # the step may yet go any of these ways
            record = max(self._records, key=lambda r: Forecast(r.layout, *r.expect(first)).inductor)
        if not self.calls and (plan := record.plans.get(sizes)) and self._is_current(plan):
            return plan
        while True:
            forecast = self._forecast(record, sizes)
            plan = forecast.allot(self._allowance)
            wished = wishes(forecast, plan)
            if pool not in wished:
                break
            pool.tried.add(wished[pool].key)
            pool.grow(wished[pool].room, args)
        plan.wishing = set(wished)
        if not wished:
            telling.conclude(plan)
            if not self.calls:
                record.keep(plan)
                if not pool.variants[0].learns_sizes:
                    self._alarm_early(forecast)
        return plan

    def _forecast(self, record: Record, sizes: Numbers) -> Forecast:
        """From this call on, with all that the step has shown so far."""
        index = len(self.calls) - (self._stretches[-1].call < len(self.calls))
        done = self.calls[:index]
        sample, sure = record.expect(done[0].sizes if done else sizes)
        if done:
            known = [*(call.sizes for call in done), sizes]
            sample = dataclasses.replace(sample, sizes=[*known, *sample.sizes[index + 1 :]])
            if self._plan and self._plan.layout is record.layout:
                drift = self._drift(self._plan, index) + self._plan.sample.at_start[index]
                drift = max(0, drift - sample.at_start[index])
                sample.beside = [size + drift for size in sample.beside]
                sample.at_start = [size + drift for size in sample.at_start]
        return Forecast(record.layout, sample, sure, [call.choice for call in done])

    def _is_current(self, plan: Allotment) -> bool:
        allowed = self._allowance.usable(self._allowance.of(plan.inductor, plan.sample.before))
        has_room = plan.peak <= allowed <= (plan.allowed * _MORE_ROOM if plan.seconds else allowed)
        is_same = plan.versions == [pool.version for pool in plan.layout.pools]
        return is_same and (has_room or allowed == plan.allowed)

    def _alarm_early(self, forecast: Forecast) -> None:
        """A step of one graph is known before it runs, and may die for want of memory."""
        if len(forecast.calls) == 1 and forecast.layout.pools[0].is_whole:
            plan = forecast.allot(self._allowance)
            telling.alarm(plan, plan.levels, self._allowance, may_fit=False)

    def _backward_ends(self, task: int) -> None:
        self._tasks.discard(task)
        if self._tasks or not self.calls:
            return
        self._gauge.lap()
        self._leave()
        calls, self.calls, self._plan, self._records = self.calls, [], None, []
        for call in calls if not torch._C._autograd._get_current_graph_task_keep_graph() else ():
            if call.is_done and call.site.is_hooked and (node := call.node()) is not None:
                call.site.pool.unpin(node)
        # A graph that waits for a later backward must have room for that too.
        later = [i for i, call in enumerate(calls) if not call.is_done and call.node() is not None]
        stretches = (*self._stretches, *(Stretch(i, "backward") for i in reversed(later)))
        record = _record_of(Layout(tuple(call.site for call in calls), stretches))
        layout, choices = record.layout, [call.choice for call in calls]
        prints = [c.site.pool.footprint(c.choice, c.sizes, c.site.accumulates) for c in calls]
        seen, levels = self._gauge.sample(layout, [call.sizes for call in calls], prints)
        sample = record.add(seen)
        if (plan := record.plans.get(calls[0].sizes)) is None or self._is_new:
            plan = self._settle(record, calls[0].sizes)
        for pool in layout.pools:
            pool.prepared = None
        ran = dataclasses.replace(plan, sample=sample, choices=choices, prints=prints)
        telling.alarm(ran, levels, self._allowance, may_fit=plan.peak <= plan.limit)

    def _settle(self, record: Record, sizes: Numbers) -> Allotment:
        """Compile what the next such step will want, so that it need not."""
        while True:
            forecast = Forecast(record.layout, *record.expect(sizes))
            plan = forecast.allot(self._allowance)
            wished = wishes(forecast, plan)
            if (pool := next((pool for pool in wished if pool.prepared), None)) is None:
                break
            pool.tried.add(wished[pool].key)
            pool.grow(wished[pool].room, None)
        if not wished:
            telling.conclude(plan)
            record.keep(plan)
        return plan


def _backward_begins(step: weakref.ref[Step], index: int, tangents: Any) -> None:
    if torch.compiler.is_compiling():  # compiled autograd traces hooks
        return
    if found := step():
        found.backward_begins(index)


def _record_of(layout: Layout) -> Record:
    first = layout.sites[0]
    records = first.pool.records.setdefault(first.accumulates, [])
    found = next((record for record in records if record.layout == layout), None) or Record(layout)
    others = [record for record in records if record is not found and record.samples]
    for record in others:
        record.idle += 1
    found.idle, records[:] = 0, [found, *others[: _MOST_RECORDS - 1]]
    return found
