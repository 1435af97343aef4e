"""Which node gets what, in the core alone. The job has two slots of two ranks."""

import itertools

from ttp.core.events import Asked, Dropped, FromNode, FromRank, Tick, ToNode
from ttp.core.machine import Job
from ttp.core.messages import Fault, Heartbeat, Hello, LauncherHello, NodeReady, Ready, Replace, ReplicaGroup, Roll
from ttp.core.policy import Policy
from ttp.core.replicas import declare
from ttp.core.requests import CancelDrainRequest, DrainRequest
from ttp.errors import FaultKind


class Site:
    def __init__(self, *names):
        self.job, self.now, self.tokens = Job(4, Policy(checkpoint_s=0)), 0.0, itertools.count(10)
        self.nodes, self.ranks, self.commands = {}, set(), []
        for name in names:
            self.join(name)

    def handle(self, event):
        self.now += 1e-6
        self.commands += self.job.handle(event, self.now)

    def join(self, name):
        self.nodes[name] = next(self.tokens)
        self.handle(LauncherHello(2, host=name, token=self.nodes[name]))
        self.handle(FromNode(name, NodeReady()))

    def train(self):
        self.ranks = set(range(4))
        for rank in self.ranks:
            self.handle(Hello(rank, 4, incarnation=0, token=rank + 1))
            self.handle(FromRank(rank, 0, 0, Ready((declare(ReplicaGroup(range(4), 4)),))))
        return self

    def wait(self, seconds, silent=()):
        for _ in range(2 * seconds):
            self.now += 0.5
            for name in self.nodes.keys() - silent:
                self.handle(FromNode(name, Heartbeat(0)))
            for rank in self.ranks.difference(silent):
                self.handle(FromRank(rank, 0, 0, Heartbeat(1)))
            self.handle(Tick())

    def slots(self):
        return {node.name: node.node_rank for node in self.job.status().nodes}


def test_a_node_that_was_silent_before_the_start_gets_its_place_back():
    site = Site("a")
    site.wait(10, silent={"a"})
    site.wait(1)
    site.join("b")
    assert {each.node for each in site.commands if isinstance(each, ToNode) and isinstance(each.message, Roll)} == {
        "a",
        "b",
    }


def test_a_node_that_is_lost_before_any_rank_has_joined_gives_way_to_a_spare():
    site = Site("a", "b", "c")
    site.wait(10, silent={"b"})
    assert (site.job.stage, site.slots()) == ("starting", {"a": 0, "b": None, "c": 1})


def test_a_cancelled_drain_leaves_the_spare_free():
    site = Site("a", "b", "c").train()
    site.handle(Asked(1, DrainRequest(node="b")))
    assert site.slots() == {"a": 0, "b": None, "c": 1}
    site.handle(Asked(2, CancelDrainRequest()))
    site.wait(1)
    assert site.slots() == {"a": 0, "b": 1, "c": None}


def test_ranks_that_are_all_silent_are_given_up_only_if_they_have_hung_up():
    site = Site("a", "b", "c").train()
    site.wait(2000, silent={"a", "b", *range(4)})
    assert (site.job.stage, site.job.state.generation) == ("training", 0)
    for rank in range(4):
        site.handle(Dropped(rank + 1, rank))
    site.wait(25, silent={"a", "b", *range(4)})
    assert site.job.state.generation == 0
    site.wait(10, silent={"a", "b", *range(4)})
    assert site.job.state.generation > 0


def test_a_rank_whose_device_is_unfit_waits_for_another_node():
    site = Site("a", "b").train()
    site.handle(FromRank(3, 0, 0, Fault(0, "it failed its health check", kind=FaultKind.DEVICE_UNFIT)))
    site.ranks.remove(3)
    site.wait(2)
    site.join("c")
    site.wait(1)
    orders = [getattr(each, "message", each) for each in site.commands]
    assert [each.node for each in orders if isinstance(each, Replace) and each.rank == 3 and each.node] == ["c"]
    assert site.slots() == {"a": 0, "b": None, "c": 1}


def test_a_fresh_node_gives_another_try_to_a_rank_whose_new_processes_were_all_lost():
    site = Site("a", "b").train()
    state = site.job.state
    state.go_without({3: 2})
    site.ranks.remove(3)
    for _ in range(state.policy.max_repeats):
        state.lose_newcomer(3)

    def starts():
        site.wait(2)
        orders = [getattr(each, "message", each) for each in site.commands]
        return sum(isinstance(each, Replace) and each.rank == 3 for each in orders)

    assert starts() == 0
    site.join("c")
    assert starts() == 1


def test_lost_nodes_are_forgotten_in_the_end():
    site = Site("a", "b").train()
    for number in range(300):
        site.join(f"pod-{number}")
        del site.nodes[f"pod-{number}"]
        site.wait(1)
    assert (site.job.stage, 258 < len(site.slots()) < 270) == ("training", True)
