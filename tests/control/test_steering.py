"""When the core shrinks, grows and drains, with stand-in ranks."""

from cluster import Cluster
from hypothesis import given
from hypothesis import strategies as st

from ttp.core import requests
from ttp.core.messages import Action, Fault, Heartbeat, Hello, Refusal, ReplicaGroup
from ttp.core.planner import choose_carriers
from ttp.core.policy import Budget
from ttp.core.replicas import resolve


def strategies(cluster):
    return [(report.strategy, report.training_ranks) for report in cluster.reports]


def test_a_late_replacement_is_waited_for_30_s_and_joins_later():
    cluster = Cluster(can_shrink=True)
    cluster.kill(2)
    cluster.settle(stuck=[2])
    cluster.wait(29.5)
    cluster.settle(stuck=[2])
    assert not cluster.reports
    cluster.wait(1)
    cluster.settle(stuck=[2])
    assert strategies(cluster) == [("shrink", 3)]
    cluster.settle()
    assert strategies(cluster) == [("shrink", 3), ("grow", 4)]


def test_a_replacement_that_fails_in_its_set_up_is_not_tried_again_until_asked():
    cluster = Cluster(can_shrink=True)
    cluster.kill(2)
    cluster.settle(stuck=[2])
    cluster.handle(Hello(2, 4, incarnation=1))
    cluster.say(2, Fault(0, "ImportError"))
    cluster.settle()
    assert strategies(cluster) == [("shrink", 3)] and "failed in its set-up" in cluster.job.status().ranks[2].note
    cluster.ask(requests.GrowRequest())
    cluster.settle()
    assert strategies(cluster)[1:] == [("grow", 4)] and cluster.answers[0].text == "all 4 ranks are training"


def test_a_batch_that_kills_its_carriers_does_not_take_the_last_one():
    cluster = Cluster(can_shrink=True, strategies=("shrink",))
    cluster.proving = False
    for rank in (3, 2, 1):
        cluster.kill(rank)
        cluster.settle()
    assert cluster.outcome.saved_step == 7 and "not shrunk, as 2 attempts have failed" in cluster.notices[-1]


def test_the_state_is_saved_before_one_rank_goes_on_alone():
    cluster = Cluster(can_shrink=True, strategies=("shrink",))
    for rank in (3, 2, 1):
        assert not cluster.job.state.saved
        cluster.kill(rank)
        cluster.settle()
    assert strategies(cluster) == [("shrink", 3), ("shrink", 2), ("shrink", 1)] and cluster.job.state.saved == [7]


def test_a_stop_that_cannot_save_lets_the_job_go_on():
    cluster = Cluster()
    cluster.failing = {(0, Action.SNAPSHOT)}
    cluster.ask(requests.SaveAndStopRequest())
    cluster.settle()
    assert cluster.outcome is None and cluster.log[-1][1] is Action.CONTINUE
    assert cluster.answers == [
        Refusal("step 7 was not saved, as rank 0 raised OSError: handler. The job has not stopped.")
    ]


def test_a_persistent_straggler_is_drained_once_if_that_is_asked_for():
    for wanted in (False, True):
        cluster = Cluster(drain_stragglers=wanted)
        for rank in range(4):
            cluster.beats[rank] = lambda now, rank=rank: {
                "work_steps": int(now),
                "work_s": int(now) * (0.9 if rank == 2 else 0.2),
            }
        cluster.wait(25)
        assert list(cluster.understudies) == [2] * wanted
    cluster.join_beside(2)
    cluster.settle()
    assert [(report.strategy, report.cause) for report in cluster.reports] == [
        ("drain", "drain of rank 2, a straggler")
    ]
    cluster.wait(40)
    assert not cluster.understudies


@given(st.integers(1, 4), st.integers(1, 6), st.sets(st.integers(0, 23)))
def test_each_missing_rank_has_a_live_replica_for_its_carrier_and_the_load_is_even(shards, count, absent):
    absent &= set(range(shards * count))
    layout = (resolve(0, ReplicaGroup(tuple(range(shards * count)), count)),)
    carriers = choose_carriers(layout, absent)
    assert (carriers is None) == any(absent.issuperset(replicas) for replicas in layout[0].holders)
    for replicas in layout[0].holders if carriers is not None else ():
        live = [rank for rank in replicas if rank not in absent]
        assert all(carriers[rank] in live for rank in absent.intersection(replicas))
        loads = [list(carriers.values()).count(rank) for rank in live]
        assert max(loads) - min(loads) <= 1
        assert 0 not in replicas or carriers.get(0, 0) == live[0]


def test_a_writer_that_stays_busy_fails_a_stop_and_puts_off_no_later_checkpoint():
    cluster = Cluster(phase_timeout_s=10, checkpoint_steps=100)
    cluster.busy_writers = {0}
    cluster.ask(requests.SaveAndStopRequest())
    for _ in range(48):
        cluster.wait(0.25)
        for rank in cluster.busy():
            cluster.act(rank)
    assert cluster.answers == [Refusal("nothing was saved within 10 s (phase_timeout). The job has not stopped.")]
    cluster.settle()
    assert cluster.snapshot_steps[-1] == 100


def test_a_drain_waits_for_the_checkpoint_that_is_being_written():
    cluster = Cluster(checkpoint_s=1)
    cluster.wait(1.5)
    cluster.say(1, Heartbeat(8))
    cluster.ask(requests.DrainRequest((1,)))
    cluster.join_beside(1)
    cluster.settle()
    assert cluster.snapshot_steps[-1] == 8 and Action.HOLD not in dict(cluster.log).values()


def test_a_drain_without_a_new_process_is_given_up_if_its_first_step_keeps_failing():
    cluster = Cluster(can_shrink=True)
    cluster.ask(requests.DrainRequest((1,), shrink=True))
    for _ in range(3):
        cluster.settle(until=lambda: cluster.job.state.carriers and (0, Action.RESUME) in cluster.log[-1:])
        cluster.say(0, Fault(7, "MemoryError"))
        cluster.settle(until=lambda: not cluster.job.state.carriers)
    cluster.settle()
    assert cluster.answers == [Refusal("the drain of rank 1 did not happen: 3 attempts in a row failed.")]
    assert strategies(cluster) == [("retry", 4)] * 3


def test_a_return_that_keeps_failing_leaves_the_job_shrunk():
    cluster = Cluster(can_shrink=True, strategies=("shrink",), budget=Budget(1, 100))
    cluster.kill(2)
    cluster.settle()
    cluster.failing = {(2, Action.REPAIR)}
    cluster.ask(requests.GrowRequest())
    cluster.settle()
    assert cluster.outcome is None and strategies(cluster) == [("shrink", 3)] + [("retry", 3)] * 3
    assert "did not come back" in cluster.answers[0].reason


def test_a_manager_that_repeats_a_fault_does_not_start_the_recovery_again():
    cluster = Cluster()
    for _ in range(3):
        cluster.ask(requests.StopTrainingRequest((requests.RankFault(1),)))
        cluster.settle(stuck=[1])
    assert cluster.job.state.generation == 1


def test_condemned_ranks_go_on_if_their_state_cannot_be_saved():
    cluster = Cluster(can_reload=True, saved=[3])
    cluster.failing = {(0, Action.SAVE)}
    cluster.ask(requests.StopTrainingRequest(tuple(map(requests.RankFault, range(4)))))
    cluster.settle()
    assert [(report.strategy, report.step) for report in cluster.reports] == [("retry", 7)]
