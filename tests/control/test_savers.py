"""A controller with no majority, which may only save, and the ranks that it calls."""

from dataclasses import replace

from ttp.core.allegiance import Allegiance, Verdict
from ttp.core.events import FromRank, Tick
from ttp.core.machine import Job
from ttp.core.messages import Hello, Leaderless, Ping, Ready, Refusal, ReplicaGroup, Welcome
from ttp.core.policy import Policy
from ttp.core.replicas import declare


def test_its_refusal_counts_only_once_the_leader_has_fallen_silent():
    rank, refusal = Allegiance(), Refusal("given up on", saving=True)
    rank.judge("leader", Welcome(0, 1), 1, 0, now_s=0)
    assert rank.judge("saver", refusal, 2, 0, now_s=1) is Verdict.IGNORE
    rank.judge("saver", Leaderless(), 2, 0, now_s=2)
    rank.judge("leader", Ping(), 1, 0, now_s=2)
    assert rank.judge("saver", refusal, 2, 0, now_s=3) is Verdict.IGNORE
    rank.judge("saver", Leaderless(), 2, 0, now_s=4)
    assert rank.pleads_with("saver", now_s=5, stuck_s=0, patience_s=30)
    assert rank.judge("saver", refusal, 2, 0, now_s=5) is Verdict.OBEY


def test_ranks_that_come_late_together_have_it_start_over_once():
    size = 64
    job, ready = Job(size, Policy()), Ready((declare(ReplicaGroup(tuple(range(size)), size)),))
    hellos = [Hello(rank, size, token=rank + 1) for rank in range(size)]
    for hello in hellos:
        job.handle(hello, 0)
        job.handle(FromRank(hello.rank, 0, 0, ready), 0)
    job.state.saving_only = True
    saver = Job.take_over(job.state, job.situation(), 1, 0)

    def greet_all():
        for hello in hellos:
            saver.handle(replace(hello, run="run"), 1)

    greet_all()
    before = saver.state.generation
    greet_all()
    saver.handle(Tick(), 1)
    assert saver.state.generation == before + 1
