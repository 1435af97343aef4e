"""Packets are silently lost between two sides, until the network heals."""

import pytest
from processes import variants


@pytest.mark.parametrize(("cut_off", "one_way"), [(0, False), (1, True), *variants((0, True), (1, False))])
def test_the_majority_goes_on_and_the_other_side_returns_as_a_spare(job, cut_off, one_way):
    hosts = job.start(2, spares=1, each=2)
    job.network.cut([hosts[cut_off]], one_way=one_way)
    assert job.wait_for_incident(1).strategy == "replace"
    expected = ["n2", "n2", "n1", "n1"] if cut_off == 0 else ["n0", "n0", "n2", "n2"]
    assert job.wait_for_steps() == expected
    job.network.heal()
    job.launchers[hosts[2]].wait_for_output(f"node n{cut_off} is back")
    assert job.wait_for_steps() == expected
    job.wait_for_backups(2)
    hosts[2].kill()  # So the node that came back has to take its ranks.
    assert (job.wait_for_incident(2).strategy, job.wait_for_steps()) == ("replace", ["n0", "n0", "n1", "n1"])
    job.finish(*hosts[:2])


def test_a_node_that_returns_just_as_a_spare_is_promoted_becomes_a_spare(job):
    hosts = job.start(2, spares=1)
    job.block("set-up")
    job.network.cut([hosts[1]])
    job.wait_at("set-up")
    job.network.heal()
    job.launchers[hosts[0]].wait_for_output("node n1 is back")
    job.unblock("set-up")
    assert (job.wait_for_incident(1).strategy, job.wait_for_steps()) == ("replace", ["n0", "n2"])
    assert [node["state"] for node in job.operate(hosts[0], "status")["nodes"] if node["name"] == "n1"] == ["spare"]
    job.finish(*hosts)


@pytest.mark.thorough
def test_the_side_with_no_majority_only_saves(job):
    job.env["TTP_QUORUM_TIMEOUT"] = "1"
    hosts = job.start(3)
    job.network.cut(hosts[:1])
    assert job.launchers[hosts[0]].finish().code == 1
    job.wait_for_steps((1, 2))
    (saved,) = job.run_dir.checkpoints.glob("term-*/step-*")
    assert int(saved.name.removeprefix("step-")) == max(each[0] for each in job.commits() if each[3] == "n0")
    job.finish(*hosts[1:])


def test_a_network_that_fails_everywhere_for_a_while_costs_nothing(job):
    hosts = job.start(3)
    for host in hosts:
        job.network.cut([host])
    job.launchers[hosts[0]].wait_for_output("has no majority")
    job.network.heal()
    job.launchers[hosts[0]].wait_for_output("has taken over")
    assert job.wait_for_steps() == ["n0", "n1", "n2"]
    job.finish(*hosts)
    assert job.incidents() == []
