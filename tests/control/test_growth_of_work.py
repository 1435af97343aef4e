"""The core's work is counted in lines run, which unlike time is the same on every machine."""

import sys
from collections import Counter

from ttp.core.events import FromNode, FromRank, Send, Tick
from ttp.core.machine import Job
from ttp.core.messages import (
    Action,
    Committed,
    Done,
    Goodbye,
    Heartbeat,
    Hello,
    Holdings,
    LauncherHello,
    Lost,
    NodeReady,
    Outcome,
    Ready,
    ReplicaGroup,
    Reply,
)
from ttp.core.policy import Policy
from ttp.core.replicas import declare
from ttp.core.seat import Seat


def lines_for_each_rank(size):
    seat, lines, outputs = Seat("a:1/1", 5), Counter(), []
    seat.found(Job(size, Policy(checkpoint_s=0)), "run", 0)
    ready, incarnations = Ready((declare(ReplicaGroup(range(size), size)),)), Counter()

    def feed(stage, events):
        def trace(frame, event, argument):
            lines[stage] += event == "line"
            return trace

        for event in list(events):
            sys.settrace(trace)
            try:
                seat.handle(event, 0)
                outputs.extend(seat.flush(0))
            finally:
                sys.settrace(None)

    def all_say(stage, message):
        generation = seat.job.state.generation
        feed(stage, (FromRank(rank, incarnations[rank], generation, message) for rank in range(size)))

    def last(action):
        return [each.order.number for each in outputs if isinstance(each, Send) and action in each.order.actions][-1]

    for node in range(size // 4):
        feed("nodes", [LauncherHello(4, host=f"n{node}", token=node + 1), FromNode(f"n{node}", NodeReady())])
    feed("hellos", (Hello(rank, size, incarnation=0, token=rank + 1) for rank in range(size)))
    all_say("set-up", ready)
    all_say("heartbeats", Heartbeat(1))
    feed("heartbeats", [Tick()])
    feed("recovery", (Lost(rank, 0, "was killed") for rank in range(size // 4)))
    all_say("recovery", Reply(last(Action.STOP), holdings=Holdings((1,))))
    incarnations.update(range(size // 4))
    feed("recovery", (Hello(rank, size, incarnation=1, token=size + rank + 1) for rank in range(size // 4)))
    all_say("recovery", ready)
    all_say("recovery", Reply(last(Action.REPAIR)))
    all_say("recovery", Committed(2))
    all_say("end", Done(2))
    all_say("end", Goodbye(2))
    assert Outcome() in outputs
    return {stage: count / size for stage, count in lines.items()}


def test_the_work_for_each_rank_does_not_grow_with_the_job():
    small, large = lines_for_each_rank(32), lines_for_each_rank(512)
    assert {stage: round(large[stage] / lines, 1) for stage, lines in small.items() if large[stage] > 1.1 * lines} == {}
