"""`make simulation` runs 100,000 schedules, and `make simulation ARGS="--replay SEED"` prints one."""

from collections import Counter

import pytest
from simulation.fleet import Fleet
from simulation.sharded import Sharded
from simulation.world import World

from ttp.core import planner
from ttp.core.findings import note_holdings


def test_the_promises_hold_in_random_schedules():
    endings, strategies, done = Counter(), Counter(), Counter()
    for seed in range(2000):
        world = World(seed)
        try:
            endings[world.run()] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        strategies.update(report.strategy for report in world.reports)
        done.update(world.operators.done)
    assert min(endings["finished"], endings["stopped"]) > 200
    assert min(strategies[name] for name in ("retry", "replace", "shrink", "reload", "save", "drain", "grow")) > 20
    assert min(done[f"{name}Request"] for name in ("Pause", "Continue", "Save", "SaveAndStop", "Drain", "Choose")) > 5


def test_a_seed_replays_the_same_events():
    traces = [], []
    for trace in traces:
        World(7, trace=lambda *things, trace=trace: trace.append(repr(things))).run()
    assert traces[0] == traces[1] != []


def overlook_corruption(state, incident, rank, held):
    note_holdings(state, incident, rank, held)
    incident.distrust = ""


@pytest.mark.parametrize(
    ("target", "mistake"),
    [
        ("ttp.core.planner.vote", lambda layout, checksums: set()),
        ("ttp.core.findings.note_holdings", overlook_corruption),
        ("ttp.core.ladder.plan_save", lambda survey: planner.NoPlan("")),
        ("ttp.core.recovery.Recovery._check_restored", lambda self: None),
        ("ttp.core.ladder.Ladder._save", lambda self: None),
        ("ttp.core.ladder.Ladder._shortage", lambda self, absent: ""),
        ("ttp.core.pauses.Pauses.wants_halt", property(lambda self: bool(self._pause_tickets))),
        ("ttp.core.silence.Silence.set_clock", lambda self, now: setattr(self._state, "now_s", now)),
    ],
)
def test_it_catches_a_core_that_breaks_a_promise(monkeypatch, target, mistake):
    monkeypatch.setattr(target, mistake)
    with pytest.raises(AssertionError):
        for seed in range(2000):
            World(seed).run()


def test_the_promises_hold_for_sharded_jobs():
    endings, strategies, seen = Counter(), Counter(), Counter()
    for seed in range(600):
        world = Sharded(seed)
        try:
            endings[world.run()] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        strategies.update(report.strategy for report in world.reports)
        seen.update(world.seen)
    assert min(endings["finished"], endings["stopped"]) > 100
    assert min(strategies[name] for name in ("retry", "replace", "shrink", "reload", "save", "drain", "grow")) > 3
    assert min(seen[name] for name in ("recall", "save from memory", "split transfer")) > 10


@pytest.mark.parametrize(
    ("target", "mistake"),
    [
        ("ttp.core.ladder.plan_recall", lambda survey, limits: None),
        ("ttp.core.ladder.plan_save_from_memory", lambda survey, limits: None),
        ("ttp.core.ladder.Ladder._unsurveyed", lambda self: frozenset()),
        ("ttp.core.state.WholeReplicas", lambda layout: None),
    ],
)
def test_it_catches_a_core_that_breaks_a_promise_to_sharded_jobs(monkeypatch, target, mistake):
    monkeypatch.setattr(target, mistake)
    with pytest.raises(AssertionError):
        for seed in range(400):
            Sharded(seed).run()


def test_takeovers_and_partitions_keep_the_promises_and_never_give_two_leaders():
    endings, takeovers = Counter(), 0
    for seed in range(9, 2000, 10):
        fleet = Fleet(seed)
        try:
            endings[fleet.run()] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        takeovers += fleet.takeovers
    assert min(endings["finished"], takeovers) > 60 and endings["saved aside"] > 10


def test_ranks_that_still_trusted_their_leader_come_to_a_saver_later():
    """In this schedule a launcher with notice asks for the save, before any rank has missed the frozen leader."""
    assert Fleet(24629).run() == "saved aside"


def test_a_rank_that_a_saver_has_given_up_on_finds_out_when_the_network_heals():
    assert Fleet(82409).run() == "abandoned"


@pytest.mark.parametrize(
    ("target", "mistake"),
    [
        ("ttp.core.council.has_majority", lambda voters, side: True),
        ("ttp.core.council.has_majority", lambda voters, side: 2 * len(set(voters) & set(side)) >= len(voters)),
        ("ttp.core.council.Council._count", lambda self: setattr(self, "committed", self.stamp.index)),
        ("ttp.core.course.Course._start_over", lambda self, returned: None),
    ],
)
def test_it_catches_controllers_that_break_a_promise(monkeypatch, target, mistake):
    monkeypatch.setattr(target, mistake)
    with pytest.raises(AssertionError):
        for seed in range(9, 2000, 10):
            Fleet(seed).run()
