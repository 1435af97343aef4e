"""Whole nodes that are lost, come back, keep failing or are given notice."""

import re
import signal

import pytest
from processes import BIN, variants


def test_each_node_is_lost_in_turn_and_comes_back_as_a_spare(job):
    """The first has rank 0, the leader and the rendezvous store: field case 16."""
    hosts = job.start(3, spares=1, each=2)
    for number, lost in enumerate(hosts[:3], start=1):
        lost.kill()
        incident = job.wait_for_incident(number)
        assert (incident.strategy, incident.ranks) == ("replace", (2 * number - 2, 2 * number - 1))
        assert f"node {lost.name} was lost" in incident.cause
        assert incident.steps_redone <= 1
        job.wait_for_backups(2, without=[f"{lost.address}:"])
        if number == 1:  # The first controller's lock went with it.
            intruder = lost.start(job.directory, BIN / "ttp", "run", "--run-dir=run", __file__).finish()
            assert (intruder.code, "still runs" in intruder.output) == (2, True)
        job.launch(lost).wait_for_output(f"node {lost.name} has joined as a spare")
    assert job.wait_for_steps() == ["n3", "n3", "n0", "n0", "n1", "n1"]
    status = job.operate(hosts[0], "status")
    assert {node["name"]: node["node_rank"] for node in status["nodes"]} == {"n3": 0, "n0": 1, "n1": 2, "n2": None}
    job.finish(*hosts)
    assert len(job.incidents()) == 3
    assert sorted(path.name for path in job.run_dir.path.iterdir()) == [
        *("checkpoints", "controller.lock", "credentials", "incidents.jsonl", "leader.lock", "logs", "overview.json")
    ]


@pytest.mark.parametrize("flags", [["--relay"], *variants(([],))])
def test_two_nodes_go_on_with_a_spare_when_the_first_loses_power(job, flags):
    first, *others = job.start(2, spares=1, each=2, flags=flags)
    job.network.power_off(first)
    assert (job.wait_for_incident(1).strategy, job.wait_for_steps()) == ("replace", ["n2", "n2", "n1", "n1"])
    job.finish(*others)
    assert len(job.incidents()) == 1


def test_two_nodes_with_no_spare_are_saved_when_the_first_dies_and_then_resume(job):
    job.env["TTP_QUORUM_TIMEOUT"] = "1"
    first, second = job.start(2, each=2)
    first.kill()
    result = job.launchers[second].finish()
    step = max(job.commits())[0]
    (saved,) = job.run_dir.checkpoints.glob("term-2-*/step-*")
    assert (result.code, "no majority" in result.output, str(saved) in result.output) == (1, True, True)
    assert (
        int(saved.name.removeprefix("step-")) >= max(each[0] for each in job.commits() if each[3] == "n1") >= step - 1
    )
    job.launch(first), job.launch(second)
    job.launchers[second].wait_for_output(f"resuming at step {int(saved.name.removeprefix('step-'))} ")
    job.check_commits()
    (job.directory / "commits").write_text("")
    job.wait_for_steps()
    job.finish(first, second)
    assert not list(job.run_dir.checkpoints.glob("term-*"))


def test_the_leaders_side_wins_a_tie_shrinks_and_grows_onto_a_new_node(job):
    first, second = job.start(2, each=2)
    second.kill()
    assert (job.wait_for_incident(1).strategy, job.incidents()[0].training_ranks) == ("shrink", 2)
    third = job.network.add("n2")
    job.launch(third)
    assert job.wait_for_steps() == ["n0", "n0", "n2", "n2"]
    job.finish(first, third)
    assert {incident.strategy for incident in job.incidents()[1:]} == {"grow"}


def test_a_node_that_keeps_failing_is_set_aside(job):
    job.env["TTP_NODE_FAILURES"] = "2"
    hosts = job.start(2, spares=1, each=2)
    job.kill_rank(2)
    job.wait_for_incident(1)
    assert job.wait_for_steps() == ["n0", "n0", "n1", "n1"]
    job.kill_rank(2)
    assert "node n1 is set aside" in job.wait_for_incident(3).cause
    assert job.wait_for_steps() == ["n0", "n0", "n2", "n2"]
    assert [node["state"] for node in job.operate(hosts[0], "status")["nodes"] if node["name"] == "n1"] == ["set aside"]
    job.finish(*hosts)


def test_a_notice_drains_one_node_and_saves_the_job_when_none_is_left(job):
    hosts = job.start(2, spares=1, each=2)
    for host, ranks, strategy in ((hosts[0], range(4), "drain"), (hosts[1], (0, 1), "drain")):
        job.launchers[host].process.send_signal(signal.SIGTERM)
        assert job.launchers[host].finish().code == 75
        assert job.wait_for_steps(ranks)[0] == "n2"
        assert (job.incidents()[-1].strategy, job.incidents()[-1].steps_redone) == (strategy, 0)
    job.launchers[hosts[2]].process.send_signal(signal.SIGTERM)
    assert job.launchers[hosts[2]].finish().code == 75
    assert (job.incidents()[-1].strategy, job.incidents()[-1].step) == ("save", max(job.commits())[0])
    job.check_commits()


def test_a_notice_to_all_nodes_saves_the_job(job):
    hosts = job.start(2, spares=1)
    for host in hosts:
        job.launchers[host].process.send_signal(signal.SIGTERM)
    assert [job.launchers[host].finish().code for host in hosts] == [75] * 3
    assert (job.incidents()[-1].strategy, job.incidents()[-1].step) == ("save", max(job.commits())[0])


@pytest.mark.thorough
def test_a_new_first_node_waits_for_the_survivor_to_be_saved(job):
    """A scheduler sends one at once. Starting from the last checkpoint would throw the survivor's steps away."""
    job.env["TTP_QUORUM_TIMEOUT"] = "6"
    first, second = job.start(2)
    first.kill()
    third = job.network.add("n2")
    job.flags[2] = f"--rdzv-endpoint={third.address}"
    job.launch(third)
    job.launchers[second].finish()
    (saved,) = re.findall(r"step (\d+) saved", job.launchers[second].output)
    job.launch(second)
    job.launchers[third].wait_for_output(f"resuming at step {saved} ")
