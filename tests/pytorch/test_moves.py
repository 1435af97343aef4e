"""Pause, save, drain and stop, through the operator's commands. Each leaves the bits of plain DDP."""

import json
import os
import signal

import pytest
from processes import operate, wait_for_detail, wait_until

from ttp import Refused


def test_pause_save_drain_and_stop_each_with_a_fault_in_its_middle(rig, pool):
    def command(*arguments):
        done = operate(rig.directory, *arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def kill(rank):
        before = engine.status().incidents
        os.kill(engine.status().ranks[rank].pid, signal.SIGKILL)
        wait_until(lambda: (status := engine.status()).incidents > before and status.stage == "paused", "the repair")

    rig.allow(3)
    # Rank 0 dies as it writes the checkpoint, and rank 3's new process as it takes the state.
    inject = "kill at save when rank=0 and step=4; kill at repair when rank=3 and step=7"
    inject += "; kill at snapshot when rank=1 and step=10"
    with rig.start("kill:2:3:end", inject=inject) as job, job.engine() as engine:
        rig.wait_inside(3, engine)
        pausing = pool.submit(command, "pause")
        wait_for_detail(engine, "pausing at")
        rig.allow(6)  # Rank 2 dies on its way to the agreed step.
        assert pausing.result()["step"] == 4
        kill(1)
        assert command("save") == {"ok": True, "text": "step 4 saved", "step": 4}
        status = command("status")
        assert (status["stage"], status["step"], status["checkpoint"]) == ("paused", 4, 4)
        command("continue")

        rig.wait_inside(6, engine)
        old = status["ranks"][3]["pid"]
        draining = pool.submit(command, "drain", "--rank=3")
        wait_until(lambda: engine.status().ranks[3].note.endswith("is ready"), "the new process")
        assert engine.status().ranks[3].pid == old
        pausing = pool.submit(engine.pause)  # so that the second attempt has the time
        wait_for_detail(engine, "pausing at")
        rig.allow(9)
        assert draining.result()["text"] == "rank 3 drained"
        assert engine.status().ranks[3].pid != old
        engine.resume()

        rig.wait_inside(9, engine)
        stopping = pool.submit(command, "stop")
        wait_for_detail(engine, "stopping at")
        rig.allow(99)
        assert stopping.result()["text"] == "stopped, with step 10 saved"
        result = job.finish()
    assert result.code == 0 and "the job stopped on request" in result.output
    assert not list(rig.directory.glob("result-*"))
    incidents = command("incidents")
    assert [i["strategy"] for i in incidents] == ["replace", "replace", "replace", "retry", "drain", "save"]
    assert incidents[3]["cause"].startswith("drain of rank 3, the ") and not incidents[3]["kind"]
    assert [i["steps_redone"] for i in incidents[1:]] == [0] * 5
    assert operate(rig.directory, "status").returncode == 3
    assert rig.run().code == 0 and rig.results() == rig.expected()


@pytest.mark.thorough
def test_a_budget_of_three_outlasts_ten_drains_and_a_bug_still_stops_the_job(rig, pool):
    """Field case 18."""
    options, flags = "--workers 0 --steps 24", ("--failure-budget=3",)
    rig.allow(2)
    with rig.start(options=options, flags=flags) as job, job.engine() as engine:
        for number in range(9):
            rig.wait_inside(2 + 2 * number, engine)
            draining = pool.submit(engine.drain, [number % 4])
            wait_for_detail(engine, "halting at")
            rig.allow(4 + 2 * number)
            draining.result()
        rig.wait_inside(20, engine)
        pausing = pool.submit(engine.pause)
        wait_for_detail(engine, "pausing at")
        rig.allow(99)
        pausing.result()
        engine.drain(node=engine.status().ranks[0].host)  # With no replica left, it goes by way of a checkpoint.
        engine.resume()
        result = job.finish()
    assert result.code == 0 and rig.results() == rig.expected(options)
    assert [(i["strategy"], i["steps_redone"], i["inexact"]) for i in result.incidents] == [("drain", 0, "")] * 10

    (rig.directory / "run").rename(rig.directory / "first run")
    result = rig.run("bug:1:7:forward", options=options, flags=flags)
    assert result.code == 1 and "the failure budget of 3 is spent" in result.output
    assert result.output.count("KeyError: 'injected in forward'\n") == 1 and "step-000000007" in result.checkpoints


def test_a_drain_is_cancelled_a_save_outlasts_its_command_and_a_pause_ends_by_itself(rig, pool):
    options = "--workers 0"
    rig.allow(2)
    with rig.start(options=options) as job, job.engine() as engine:
        rig.wait_inside(2, engine)
        draining = pool.submit(engine.drain, [1])
        wait_until(
            lambda: engine.status().ranks[1].note.endswith("is in set-up") or "ready" in engine.status().ranks[1].note,
            "it",
        )
        assert operate(rig.directory, "drain", "--cancel").stdout == "the drain of rank 1 is cancelled\n"
        with pytest.raises(Refused, match="it was cancelled"):
            draining.result()
        late = operate(rig.directory, "save", "--timeout=0.2")
        assert late.returncode == 4 and "The request stands" in late.stderr
        pausing = pool.submit(engine.pause, 0.2)
        wait_for_detail(engine, "pausing at")
        rig.allow(6)
        assert pausing.result().step == 3
        wait_until(lambda: engine.status().checkpoint == 3, "the checkpoint")
        rig.allow(99)
        result = job.finish()
    assert result.code == 0 and not result.incidents and "the pause has lasted its 0.2 s" in result.output
    assert rig.results() == rig.expected(options) and "step-000000003" in result.checkpoints


def test_a_standby_has_done_its_set_up_before_the_kill_and_is_renewed(rig):
    def standbys_are_ready():
        status = engine.status()
        return status.stage == "training" and not any(rank.note for rank in status.ranks)

    def pids(rank):
        return [int(pid) for pid in (rig.directory / f"pids-{rank}").read_text().split()]

    rig.allow(3)
    with rig.start(flags=["--standby"], ranks=2) as job, job.engine() as engine:
        for step, rank in [(3, 1), (6, 1), (8, 0)]:
            rig.allow(step)
            rig.wait_inside(step, engine)
            wait_until(standbys_are_ready, "the standbys")
            *_, old, standby = pids(rank)
            os.kill(old, signal.SIGKILL)
            wait_until(lambda: engine.status().ranks[rank].pid == standby, "the standby to take over")  # noqa: B023
        rig.allow(99)
        result = job.finish()
    assert result.code == 0 and rig.results(2) == rig.expected(ranks=2)
    assert [(each["strategy"], each["phases_s"].get("arrival", 0)) for each in result.incidents] == [("replace", 0)] * 3
