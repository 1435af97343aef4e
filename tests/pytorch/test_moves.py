"""Pause, save, drain and stop, through the operator's commands. Each leaves the bits of plain DDP."""

import json
import os
import signal

import pytest
from processes import operate, wait_until

from ttp import Refused


def reach(engine, step):
    wait_until(lambda: (status := engine.status()).step >= step and status.stage == "training", f"step {step}")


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
        reach(engine, 3)
        pausing = pool.submit(command, "pause")
        wait_until(lambda: engine.status().detail == "pausing", "the request")
        rig.allow(6)  # Rank 2 dies on its way to the agreed step.
        assert pausing.result()["step"] == 4
        kill(1)
        assert command("save") == {"ok": True, "text": "step 4 saved", "step": 4}
        status = command("status")
        assert (status["stage"], status["step"], status["checkpoint"]) == ("paused", 4, 4)
        command("continue")

        reach(engine, 6)
        old = status["ranks"][3]["pid"]
        draining = pool.submit(command, "drain", "--rank=3")
        wait_until(lambda: engine.status().ranks[3].note.endswith("is ready"), "the new process")
        assert engine.status().ranks[3].pid == old
        pausing = pool.submit(engine.pause)  # so that the second attempt has the time
        wait_until(lambda: engine.status().detail == "pausing", "the request")
        rig.allow(9)
        assert draining.result()["text"] == "rank 3 drained"
        assert engine.status().ranks[3].pid != old
        engine.resume()

        reach(engine, 9)
        stopping = pool.submit(command, "stop")
        wait_until(lambda: engine.status().detail, "the request")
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


def test_a_budget_of_three_outlasts_ten_drains_and_a_bug_still_stops_the_job(rig, pool):
    """Field case 18."""
    options, flags = "--workers 0 --steps 24", ("--failure-budget=3",)
    rig.allow(2)
    with rig.start(options=options, flags=flags) as job, job.engine() as engine:
        for number in range(9):
            reach(engine, 2 + 2 * number)
            draining = pool.submit(engine.drain, [number % 4])
            wait_until(lambda: any(rank.note.endswith("is ready") for rank in engine.status().ranks), "the new process")
            rig.allow(4 + 2 * number)
            draining.result()
        pausing = pool.submit(engine.pause)
        wait_until(lambda: engine.status().detail == "pausing" or pausing.done(), "the request")
        rig.allow(99)
        engine.drain(node=engine.status().ranks[0].host)  # With no replica left, it goes by way of a checkpoint.
        engine.resume()
        result = job.finish()
    assert result.code == 0 and rig.results() == rig.expected(options)
    assert [(i["strategy"], i["steps_redone"], i["inexact"]) for i in result.incidents] == [("drain", 0, "")] * 10

    (rig.directory / "run").rename(rig.directory / "first run")
    result = rig.run("bug:1:7:forward", options=options, flags=flags)
    assert result.code == 1 and "the failure budget of 3 is spent" in result.output
    assert result.output.count("KeyError: 'injected in forward'\n") == 1 and "step-000000007" in result.checkpoints


def test_a_drain_is_cancelled_a_save_needs_no_pause_and_a_pause_ends_by_itself(rig, pool):
    options = "--workers 0"
    rig.allow(2)
    with rig.start(options=options) as job, job.engine() as engine:
        reach(engine, 2)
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
        rig.allow(6)
        wait_until(lambda: engine.status().checkpoint == 3, "the checkpoint")
        reach(engine, 6)
        pausing = pool.submit(engine.pause, 0.2)
        wait_until(lambda: engine.status().detail == "pausing", "the request")
        rig.allow(99)
        assert pausing.result().step == 7
        result = job.finish()
    assert result.code == 0 and not result.incidents and "the pause has lasted its 0.2 s" in result.output
    assert rig.results() == rig.expected(options)
