"""Drives the state machine with stand-in ranks that do what they are told."""

import random

import pytest

from ttp.core.events import Answer, FromRank, Send, Tick
from ttp.core.incident import IncidentReport
from ttp.core.machine import Job, Stage
from ttp.core.messages import (
    DISCONNECTED,
    Action,
    Committed,
    Fault,
    Goodbye,
    Hello,
    Holdings,
    Lost,
    Outcome,
    Ready,
    Refusal,
    Replace,
    ReplicaGroup,
    Reply,
    StopRequest,
)
from ttp.core.strategies import Policy

EVERYONE = (ReplicaGroup((0, 1, 2, 3), 4),)


class Cluster:
    def __init__(self, **policy):
        self.job, self.now = Job(4, Policy(**policy)), 0.0
        self.incarnations, self.generations = dict.fromkeys(range(4), 0), dict.fromkeys(range(4), 0)
        self.state = {}  # of live ranks: the step held, or None
        self.queues = {}  # what each live or starting process has yet to do
        self.reports, self.outcome, self.log = [], None, []
        self.failing, self.proving = set(), True
        for rank in range(4):
            self.join(rank, 7)
        self.settle()

    def handle(self, event):
        for command in self.job.handle(event, self.now):
            match command:
                case Send(ranks, generation, order):
                    for rank in self.queues.keys() & ranks:
                        self.queues[rank].append((generation, order))
                case Replace(rank, incarnation):
                    self.state.pop(rank, None)
                    self.incarnations[rank], self.queues[rank] = incarnation, ["join"]
                case IncidentReport():
                    self.reports.append(command)
                case Outcome():
                    assert self.outcome is None
                    self.outcome = command

    def say(self, rank, message):
        self.handle(FromRank(rank, self.incarnations[rank], self.generations[rank], message))

    def join(self, rank, step=None):
        self.state[rank], self.queues[rank] = step, []
        self.handle(Hello(rank, 4, incarnation=self.incarnations[rank]))
        self.say(rank, Ready(EVERYONE))

    def kill(self, rank, cause="was killed"):
        self.state.pop(rank, None)
        self.queues.pop(rank, None)
        self.handle(Lost(rank, self.incarnations[rank], cause))

    def act(self, rank):
        item = self.queues[rank].pop(0)
        if item == "join":
            return self.join(rank)
        self.generations[rank], order = item
        self.log.append((rank, order.actions[0]))
        if self.failing & {(rank, action) for action in order.actions}:
            return self.say(rank, Reply(order.number, error=Fault(7, "OSError: handler")))
        match order.actions[0]:
            case Action.STOP:
                steps = () if self.state[rank] is None else (self.state[rank],)
                self.say(rank, Reply(order.number, holdings=Holdings(steps, reached=8)))
            case Action.RESUME if self.proving:
                assert self.state[rank] is not None
                self.say(rank, Committed(8))
            case Action.REBUILD | Action.SAVE | Action.RENAME:
                sources = [move.source for move in order.transfers] + [r for s in order.savers for r in s.ranks]
                assert rank not in sources or self.state[rank] == order.step
                if any(move.destination == rank for move in order.transfers):
                    self.state[rank] = order.step
                self.say(rank, Reply(order.number))
        return None

    def busy(self):
        return [rank for rank, queue in self.queues.items() if queue]

    def settle(self, until=lambda: False, stuck=()):
        while not until() and (ranks := [rank for rank in self.busy() if rank not in stuck]):
            self.act(ranks[0])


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
    cluster = Cluster(phase_timeout_s=10)
    cluster.say(0, Fault(7, "RuntimeError: timed out"))
    cluster.settle(stuck=[3])
    cluster.now = cluster.job.deadline_s
    cluster.handle(Tick())
    cluster.settle()
    assert [report.cause for report in cluster.reports] == ["rank 3 did not stop within 10 s"]


def test_the_only_holders_are_waited_for_however_long_they_take():
    cluster = Cluster(phase_timeout_s=10)
    cluster.kill(0)
    for _ in range(3):
        cluster.now = cluster.job.deadline_s
        cluster.handle(Tick())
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
    cluster.now = 19
    cluster.handle(Tick())
    assert not cluster.queues[0]
    cluster.now = 20
    cluster.handle(Tick())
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
        cluster.say(rank, Goodbye(9))
    assert cluster.outcome == Outcome()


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


@pytest.mark.parametrize("seed", range(300))
def test_any_interleaving_of_faults_ends_in_training_or_with_good_state_saved(seed):
    rng, cluster = random.Random(seed), Cluster()
    for _ in range(rng.randint(1, 6)):
        rank = rng.randrange(4)
        match rng.choices(["kill", "error", "stop"], [10, 10, 1])[0]:
            case "kill":
                cluster.kill(rank)
            case "error" if rank in cluster.state:
                cluster.say(rank, Fault(7, "RuntimeError"))
            case "stop":
                cluster.handle(StopRequest("asked to"))
        for _ in range(rng.randint(0, 14)):
            if cluster.busy():
                cluster.act(rng.choice(cluster.busy()))
    while cluster.busy():
        cluster.act(rng.choice(cluster.busy()))
    if cluster.outcome:
        assert cluster.outcome.saved_step == 7 or 7 not in cluster.state.values()
    else:
        assert (cluster.job.stage, cluster.state) == (Stage.TRAINING, dict.fromkeys(range(4), 7))
