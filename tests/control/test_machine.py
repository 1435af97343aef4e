"""Drives the state machine with stand-in ranks that do what they are told."""

import pytest
from cluster import Cluster

from ttp.core.events import Answer, FromRank
from ttp.core.machine import Job, Stage
from ttp.core.messages import (
    DISCONNECTED,
    Action,
    Committed,
    Fault,
    Goodbye,
    Hello,
    Lost,
    Outcome,
    Refusal,
    Reply,
    StopRequest,
)
from ttp.core.policy import Budget, Policy
from ttp.errors import FaultKind


def test_a_recovery_counts_only_when_every_rank_has_committed():
    cluster = Cluster()
    cluster.proving = False
    cluster.kill(0)
    cluster.settle()
    for rank in range(4):
        assert (cluster.reports, cluster.job.stage) == ([], Stage.RECOVERING)
        cluster.now += 0.25
        cluster.say(rank, Committed(8))
    expected = "incident 1: rank 0 was killed; replace took 1.000 s, resumed at step 7, 1 step redone"
    assert [report.line() for report in cluster.reports] == [expected]
    assert cluster.job.stage is Stage.TRAINING


def test_a_survivors_broken_connection_is_not_blamed_on_it():
    cluster = Cluster()
    cluster.say(1, Fault(7, "RuntimeError: connection reset"))
    cluster.kill(2, DISCONNECTED)
    cluster.handle(Lost(2, 0, "was killed by SIGKILL"))
    cluster.settle()
    assert [(report.ranks, report.cause) for report in cluster.reports] == [((2,), "rank 2 was killed by SIGKILL")]


def test_a_recurring_error_climbs_the_ladder_and_ends_in_a_save():
    cluster = Cluster()
    cluster.proving = False
    for replacements in (0, 0, 1, 1):
        assert cluster.outcome is None
        cluster.say(2, Fault(7, "KeyError: 'x'", "the traceback"))
        cluster.settle()
        assert cluster.incarnations[2] == replacements
    assert cluster.outcome == Outcome("rank 2 raised KeyError: 'x'", "the traceback", saved_step=7)


def test_a_rank_that_keeps_dying_ends_in_a_save():
    cluster = Cluster()
    cluster.proving = False
    for _ in range(3):
        cluster.kill(1)
        cluster.settle()
    assert cluster.outcome.saved_step == 7
    assert "3 times in a row" in cluster.outcome.failure


def test_an_error_in_code_that_is_never_run_again_does_not_recur_for_ever():
    cluster = Cluster()
    for _ in range(3):
        assert cluster.outcome is None
        cluster.say(0, Fault(6, "OSError: disk full", location="train.py:9"))
        cluster.settle()
    assert cluster.outcome.saved_step == 7


def test_errors_that_a_retry_cures_may_recur():
    cluster = Cluster()
    for _ in range(10):
        cluster.say(0, Fault(7, "MemoryError", location="train.py:5"))
        cluster.settle()
    assert [report.strategy for report in cluster.reports] == ["retry"] * 10


@pytest.mark.parametrize("action", [Action.STOP, Action.REBUILD])
@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_second_loss_during_a_recovery_is_part_of_it(action, victim):
    cluster = Cluster()
    cluster.kill(1)
    cluster.settle(until=lambda: (2, action) in cluster.log)
    cluster.kill(victim)
    cluster.settle()
    assert [(report.recovered, report.ranks) for report in cluster.reports] == [(True, tuple(sorted({1, victim})))]
    assert cluster.state == dict.fromkeys(range(4), 7)


def test_a_saver_that_dies_is_succeeded():
    cluster = Cluster(strategies=("save",))
    cluster.kill(3)
    cluster.settle(until=lambda: (0, Action.SAVE) in cluster.log)
    cluster.kill(0)
    cluster.settle()
    assert cluster.outcome.saved_step == 7
    assert (1, Action.RENAME) in cluster.log


def test_a_failing_repair_falls_to_save_and_a_failing_save_says_so():
    cluster = Cluster()
    cluster.failing = {(rank, Action.REPAIR) for rank in range(4)} | {(rank, Action.SAVE) for rank in range(4)}
    cluster.kill(1)
    cluster.settle()
    assert cluster.outcome.saved_step is None
    assert "nothing was saved, as saving raised OSError" in cluster.outcome.failure


def test_a_rank_that_does_not_stop_in_time_is_replaced():
    cluster = Cluster(hang_timeout_s=10)
    cluster.say(0, Fault(7, "RuntimeError: timed out"))
    cluster.settle(stuck=[3])
    cluster.wait(10)
    cluster.settle()
    assert [report.cause for report in cluster.reports] == ["rank 3 did not stop within 10 s"]


def test_the_only_holders_are_waited_for_however_long_they_take():
    cluster = Cluster(hang_timeout_s=10)
    cluster.kill(0)
    cluster.wait(100)
    cluster.settle()
    assert [(report.ranks, report.recovered) for report in cluster.reports] == [((0,), True)]


def test_an_error_between_two_losses_does_not_use_up_replace():
    cluster = Cluster()
    cluster.proving = False
    cluster.kill(0)
    cluster.settle()
    cluster.say(1, Fault(7, "MemoryError"))
    cluster.settle()
    cluster.proving = True
    cluster.kill(2)
    cluster.settle()
    assert [report.recovered for report in cluster.reports] == [True]


def test_a_replacement_that_never_comes_leads_to_a_save():
    cluster = Cluster(replacement_timeout_s=20)
    cluster.kill(3)
    cluster.settle(stuck=[3])
    cluster.wait(19)
    assert not cluster.queues[0]
    cluster.wait(1)
    cluster.settle(stuck=[3])
    assert cluster.outcome.saved_step == 7


def test_stale_and_repeated_messages_change_nothing():
    cluster = Cluster()
    cluster.kill(2)
    cluster.settle()
    stale = [Lost(2, 0, "again"), FromRank(2, 0, 1, Fault(7, "old process")), FromRank(1, 0, 0, Fault(7, "old round"))]
    assert [cluster.job.handle(event, 0) for event in stale] == [[], [], []]
    [answer] = cluster.job.handle(Hello(2, 4, incarnation=0), 0)
    assert isinstance(answer.message, Refusal)


def test_the_job_ends_when_all_ranks_have_finished():
    cluster = Cluster()
    for rank in range(4):
        assert cluster.outcome is None
        cluster.say(rank, Goodbye(7))
    cluster.settle()
    assert (cluster.outcome, cluster.reports, cluster.job.state.saved) == (Outcome(), [], [7])


@pytest.mark.parametrize(
    ("hello", "message"),
    [
        (Hello(0, 4), "already held by process 41 on north"),
        (Hello(4, 4), "Set RANK to a number from 0 to 3"),
        (Hello(-1, 4), "out of range"),
        (Hello(1, 8), "world size 8, but the job's is 4"),
        (Hello(1, 4, protocol=99), "same version"),
    ],
)
def test_a_wrong_process_is_refused_and_the_job_is_unharmed(hello, message):
    job = Job(4, Policy())
    job.handle(Hello(0, 4, "north", 41), 0)
    [answer] = job.handle(hello, 0)
    assert isinstance(answer, Answer)
    assert message in answer.message.reason
    assert job.stage is Stage.STARTING


def test_the_failure_budget_counts_within_its_window():
    cluster = Cluster(budget=Budget(2, 60))
    for pause in (40, 40, 10):
        cluster.kill(1)
        cluster.settle()
        cluster.wait(pause)
    assert cluster.outcome is None
    cluster.say(0, Fault(7, "MemoryError"))
    cluster.settle()
    assert cluster.outcome.failure == "rank 0 raised MemoryError; the failure budget of 2 in 60 s is spent"
    assert cluster.outcome.saved_step == 7


def test_a_preemption_does_not_spend_the_budget_or_wait_for_a_busy_rank():
    cluster = Cluster(budget=Budget(0, 60))
    cluster.handle(StopRequest("preempted", 15))
    cluster.settle()
    assert cluster.outcome == Outcome("preempted", saved_step=7, requeue=True)
    cluster = Cluster()
    cluster.handle(StopRequest("preempted", 15))
    cluster.settle(stuck=[0])
    cluster.wait(5)
    cluster.settle()
    assert (cluster.outcome.saved_step, cluster.outcome.requeue) == (7, True)


def test_a_repair_that_keeps_failing_goes_by_way_of_a_checkpoint_and_loses_no_step():
    cluster = Cluster(can_reload=True)
    cluster.failing = {(rank, Action.REPAIR) for rank in range(4)}
    cluster.say(1, Fault(7, "StateLost", kind=FaultKind.STATE_LOST))
    cluster.state[1] = None
    cluster.settle()
    assert [(report.strategy, report.step) for report in cluster.reports] == [("reload", 7)]


def test_a_phase_that_times_out_falls_to_the_next_strategy():
    cluster = Cluster(phase_timeout_s=10, strategies=("retry",))
    cluster.say(1, Fault(7, "MemoryError"))
    for _ in range(2):
        cluster.settle(until=lambda: cluster.queues[2] and Action.REPAIR in cluster.queues[2][0][1].actions)
        cluster.queues[2].clear()
        cluster.settle()
        cluster.wait(10)
    cluster.settle()
    assert (cluster.outcome.failure, cluster.outcome.saved_step) == ("rank 2 took over 10 s to restore", 7)


def test_reloads_that_get_no_further_come_to_an_end():
    cluster = Cluster(can_reload=True, saved=[7])
    for _ in range(4):
        assert cluster.outcome is None
        cluster.say(0, Fault(9, "bad sums", kind=FaultKind.PRECISION))
        cluster.settle()
    assert [report.strategy for report in cluster.reports] == ["reload"] * 3 + [""]
    assert "3 reloads have got the job no further" in cluster.outcome.failure
    assert (0, Action.SAVE) not in cluster.log


def test_a_rank_that_is_killed_once_its_script_has_ended_is_no_failure():
    cluster = Cluster(saved=[7])
    cluster.say(2, Goodbye(7))
    cluster.kill(2)
    for rank in (0, 1, 3):
        cluster.say(rank, Goodbye(7))
    assert (cluster.outcome, cluster.reports) == (Outcome(), [])


@pytest.mark.parametrize("action", [Action.STOP, Action.REBUILD])
def test_corruption_that_a_handler_meets_is_believed_though_its_rank_then_dies(action):
    cluster = Cluster(can_reload=True, saved=[2])
    cluster.say(0, Fault(7, "MemoryError"))
    cluster.settle(until=lambda: cluster.queues[1] and cluster.queues[1][0][1].actions[0] is action)
    _, order = cluster.queues[1].pop(0)
    cluster.say(1, Reply(order.number, Fault(7, "StateCorrupted", kind=FaultKind.STATE_CORRUPTED)))
    if action is Action.REBUILD:
        cluster.kill(1)
    cluster.settle()
    assert [(report.strategy, report.step) for report in cluster.reports] == [("reload", 2)]


def test_live_state_is_saved_again_if_its_checkpoint_proves_damaged():
    cluster = Cluster(can_reload=True, saved=[2], strategies=("reload",))
    cluster.say(0, Fault(7, "MemoryError"))
    cluster.settle(until=lambda: cluster.queues[1] and Action.RELOAD in cluster.queues[1][0][1].actions)
    _, order = cluster.queues[1][0]
    for queue in cluster.queues.values():
        queue.clear()
    cluster.say(1, Reply(order.number, Fault(7, "a file is missing", kind=FaultKind.BAD_CHECKPOINT)))
    cluster.settle()
    assert ([report.step for report in cluster.reports], cluster.log.count((0, Action.SAVE))) == ([7], 2)


def test_a_preempted_jobs_save_may_take_any_time():
    cluster = Cluster(phase_timeout_s=10)
    cluster.handle(StopRequest("preempted", 15))
    cluster.settle(until=lambda: cluster.queues[0] and Action.SAVE in cluster.queues[0][0][1].actions)
    cluster.wait(100)
    cluster.settle()
    assert cluster.outcome == Outcome("preempted", saved_step=7, requeue=True)


def test_the_same_error_after_the_update_is_forgiven_after_a_day():
    cluster = Cluster(heartbeat_s=10**5, silence_timeout_s=10**6, checkpoint_s=0)
    for _ in range(5):
        cluster.say(0, Fault(6, "OSError: the log server is down", location="train.py:9"))
        cluster.settle()
        cluster.now += 90_000
    assert [report.recovered for report in cluster.reports] == [True] * 5
