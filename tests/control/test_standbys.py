"""Standbys, through the state machine."""

from cluster import Cluster

from ttp.core.events import Dropped, FromNode, FromRank
from ttp.core.machine import Job
from ttp.core.messages import (
    Fault,
    Heartbeat,
    Hello,
    LauncherHello,
    Lost,
    NodeReady,
    Promote,
    Ready,
    Replace,
    ReplicaGroup,
)
from ttp.core.policy import Policy
from ttp.core.replicas import declare
from ttp.core.requests import AllowRequest, DrainRequest


def standing_by():
    cluster = Cluster(standby=True)
    for rank in range(4):
        cluster.join_beside(rank)
    return cluster


def test_there_are_none_unless_they_are_asked_for_and_could_be_used():
    assert not Cluster().understudies and not Cluster(standby=True, strategies=("retry", "shrink")).understudies


def test_a_standby_takes_over_with_no_wait_and_the_next_comes_only_after_the_incident():
    cluster = standing_by()
    cluster.kill(2)
    cluster.settle(until=lambda: cluster.understudies)
    [report] = cluster.reports
    assert report.strategy == "replace" and "join" not in cluster.queues[2]
    assert (cluster.incarnations[2], cluster.understudies) == (1, {2: 2})


def test_standbys_that_fail_are_given_up_on_and_the_job_is_unharmed():
    cluster = Cluster(standby=True)
    for _ in range(3):
        cluster.handle(Lost(1, cluster.understudies.pop(1), "was killed"))
    cluster.handle(Hello(2, 4, incarnation=cluster.understudies[2]))
    cluster.handle(FromRank(2, cluster.understudies.pop(2), 0, Fault(0, "OSError: the port is taken")))
    cluster.wait(30)
    assert cluster.understudies.keys() == {0, 3} and not cluster.reports
    assert sum("goes without a standby" in notice for notice in cluster.notices) == 2
    assert [rank.note for rank in cluster.job.status().ranks[:2]] == ["its standby is awaited", "it has no standby"]
    cluster.kill(1)
    cluster.settle()
    assert cluster.reports[0].recovered and 1 in cluster.understudies


def test_a_standby_that_is_ready_and_falls_silent_is_replaced():
    cluster = standing_by()
    for _ in range(16):
        for rank in (0, 1, 3):
            cluster.handle(FromRank(rank, 1, 0, Heartbeat(0)))
        cluster.wait(1)
    assert cluster.understudies == {2: 2} and not cluster.reports
    assert "the standby for rank 2 was frozen or cut off for 5 s" in cluster.notices


def test_standbys_go_while_replace_is_not_allowed():
    cluster = standing_by()
    cluster.ask(AllowRequest(("retry",)))
    assert not cluster.job.state.understudies
    assert not any(rank.note for rank in cluster.job.status().ranks)
    cluster.ask(AllowRequest(("replace",)))
    assert cluster.job.state.understudies.keys() == {0, 1, 2, 3}


def test_a_drain_gets_a_new_process():
    cluster = standing_by()
    cluster.ask(DrainRequest((3,)))
    assert cluster.understudies == {3: 2}


def test_a_standby_on_a_node_that_is_out_of_reach_is_passed_over():
    job, ready = Job(2, Policy(standby=True)), Ready((declare(ReplicaGroup((0, 1), 2)),))
    for token, name in enumerate("abc", start=1):
        job.handle(LauncherHello(1, host=name, token=token), 0)
        job.handle(FromNode(name, NodeReady()), 0)
    for rank, incarnation in [(0, 0), (1, 0), (1, 1)]:
        job.handle(Hello(rank, 2, incarnation=incarnation), 0)
        job.handle(FromRank(rank, incarnation, 0, ready), 0)
    assert job.state.understudies[1].present
    job.handle(Dropped(2), 0)
    commands = job.handle(Lost(1, 0, "was killed"), 0)
    assert [each.node for each in commands if isinstance(each, Replace | Promote)] == ["c"]
