"""Frozen, hung and slow ranks, as the core sees them."""

import pytest
from cluster import Cluster

from ttp.core.events import FromNode, Pulse, Tick
from ttp.core.messages import Goodbye, Heartbeat, LauncherHello, Traced, Wait
from ttp.core.words import name_ranks


def waiting(call="allreduce", since=0, **fields):
    return lambda now: {"wait": Wait(call, serial=1, seconds=now - since, **fields)}


def replaced(cluster):
    return [rank for rank, incarnation in cluster.incarnations.items() if incarnation]


def test_a_silent_rank_is_replaced_after_five_seconds():
    cluster = Cluster()
    cluster.silent = {2}
    cluster.wait(4.75)
    assert replaced(cluster) == []
    cluster.wait(0.25)
    cluster.settle()
    assert [report.cause for report in cluster.reports] == ["rank 2 was frozen or cut off for 5 s"]


@pytest.mark.parametrize("controller_too", [False, True])
def test_all_ranks_falling_silent_is_a_pause_even_in_a_collective(controller_too):
    cluster = Cluster(hang_timeout_s=4)
    cluster.beats = dict.fromkeys((0, 1, 2), waiting())
    cluster.wait(1)
    cluster.silent = {0, 1, 2, 3}
    if controller_too:
        cluster.now += 3600
        cluster.handle(Tick())
    else:
        cluster.wait(60)
    cluster.silent = {3}  # It is the last to wake.
    cluster.wait(1.5)
    assert (replaced(cluster), ["a pause" in text for text in cluster.notices]) == ([], [True] * (not controller_too))


def test_a_rank_that_only_pings_or_that_gdb_has_stopped_is_left_alone():
    cluster = Cluster()
    cluster.silent = {1, 2}
    cluster.handle(LauncherHello(4, host="a", token=1))
    cluster.handle(FromNode("a", Traced((2,), True)))
    for _ in range(30):
        cluster.handle(Pulse([(1, 0)]))
        cluster.handle(FromNode("a", Heartbeat(0)))
        cluster.wait(1)
    assert replaced(cluster) == []
    cluster.handle(FromNode("a", Traced((2,), False)))
    cluster.wait(5)
    assert replaced(cluster) == [1, 2]


def test_the_hang_timeout_is_the_groups_and_runs_only_while_a_peer_waits():
    cluster = Cluster(checkpoint_s=0)
    cluster.wait(500)
    cluster.beats = dict.fromkeys((0, 1, 3), waiting(since=500, limit_s=200))
    cluster.wait(59)
    assert cluster.notices == []
    cluster.wait(140)
    expected = "possible hang: rank 2 is stuck in the step at step 7; ranks 0, 1, 3 waited 60.0 s in allreduce"
    assert (cluster.notices, replaced(cluster)) == ([f"{expected}; acting in 140.0 s"], [])
    cluster.wait(1)
    assert replaced(cluster) == [2]


def test_an_excuse_holds_the_clock_until_it_runs_out():
    cluster = Cluster(hang_timeout_s=4)
    cluster.beats = dict.fromkeys((0, 1, 3), waiting()) | {2: lambda now: {"excused_s": max(0, 30 - now)}}
    cluster.wait(33)
    assert replaced(cluster) == []
    cluster.wait(1.25)
    assert replaced(cluster) == [2]


def test_blame_follows_the_waits_and_spares_a_rank_that_nobody_needs():
    cluster = Cluster(hang_timeout_s=4)
    cluster.beats = {0: waiting(peers=(0, 1)), 1: waiting(peers=(1, 2))}
    cluster.wait(4)
    assert replaced(cluster) == [2]


def test_when_all_wait_the_odd_call_is_named_and_the_step_is_retried():
    cluster = Cluster(hang_timeout_s=4)
    cluster.beats = dict.fromkeys(range(4), waiting(group="all ranks", number=9)) | {1: waiting("barrier")}
    cluster.wait(4)
    cluster.beats = {}
    cluster.settle()
    [report] = cluster.reports
    assert (report.ranks, report.strategy) == ((1,), "retry")
    assert "rank 1 called barrier where ranks 0, 2, 3 called allreduce (#9 of all ranks)" in report.cause


@pytest.mark.parametrize(("factor", "seconds", "named"), [(3, 60, 1), (1.2, 60, 0), (3, 9, 0)])
def test_a_straggler_is_named_once_if_it_is_slow_for_long(factor, seconds, named):
    def work(rank):
        return lambda now: {
            "work_steps": int(now * 4),
            "work_s": 0.3 * (now + (rank == 2) * (factor - 1) * min(now, seconds)),
        }

    cluster = Cluster()
    cluster.beats = {rank: work(rank) for rank in range(4)}
    cluster.wait(60)
    assert [notice.startswith("straggler: rank 2 ") for notice in cluster.notices] == [True] * named


def test_lists_of_ranks_stay_short():
    assert [name_ranks([2]), name_ranks([7, 0, 1, 2])] == ["rank 2", "ranks 0-2, 7"]
    assert name_ranks(range(0, 4000, 2)).endswith("12, 14 and 1992 more")


def test_a_waiting_rank_that_is_slow_to_answer_is_not_blamed():
    cluster = Cluster(hang_timeout_s=8)
    cluster.beats = dict.fromkeys((0, 1, 3), waiting())
    cluster.wait(7.5)
    cluster.silent = {3}
    cluster.wait(2)
    assert replaced(cluster) == [2]


def test_waiting_for_a_rank_whose_script_has_ended_saves_and_stops():
    cluster = Cluster(hang_timeout_s=4)
    cluster.say(2, Goodbye(7))
    cluster.beats = dict.fromkeys((0, 1, 3), waiting())
    cluster.wait(4)
    cluster.settle()
    assert ("rank 2 " in cluster.outcome.failure, cluster.outcome.saved_step) == (True, 7)
