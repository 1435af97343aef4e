"""Frozen, hung and slow ranks: field cases 7, 8, 11 and 12."""

import contextlib
import os
import re
import signal
import sys

import pytest
from processes import BIN, Command, run_ttp, start_ttp, write

QUICK = {"TTP_SILENCE_TIMEOUT": "3", "TTP_HEARTBEAT_INTERVAL": "0.1"}
TINY = """
import datetime, hashlib, os, sys, time, torch, torch.distributed as dist, ttp.torch
job = ttp.torch.init(timeout=datetime.timedelta(seconds={timeout}))
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
job.protect(model=model, optimizer=optimizer)
first = os.environ.get("TTP_INCARNATION", "0") == "0"
{setup}
for step in job.steps({steps}):
    with step:
        {body}
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if step.committed and step.index < 9:
        print("committed", step.index, flush=True)
print("weights", hashlib.sha256(model.module.weight.detach().numpy().tobytes()).hexdigest())
"""


def tiny(directory, setup="", body="pass", timeout=600, steps=6):
    return write(directory, TINY.format(setup=setup, body=body, timeout=timeout, steps=steps))


def test_a_frozen_rank_is_replaced_and_changes_nothing_when_it_wakes(tmp_path):
    script, flags = tiny(tmp_path), ["--run-dir=run", "--world-size=2"]
    with Command(tmp_path, BIN / "ttp-controller", *flags) as controller, contextlib.ExitStack() as stack:
        controller.wait_for_output("listening on")

        def start(rank):
            env = {"RANK": str(rank), "WORLD_SIZE": "2", "TTP_RUN_DIR": "run"}
            env["TTP_INJECT"] = "freeze at backward when rank=1 and step=3; slow(2) when rank=0 and step=4"
            return stack.enter_context(Command(tmp_path, sys.executable, script, env=env))

        survivor, frozen = start(0), start(1)
        controller.wait_for_output("rank 1 was frozen")
        replacement = start(1)
        replacement.wait_for_output("committed 3")
        os.kill(frozen.process.pid, signal.SIGCONT)
        woken, results = frozen.finish(), [survivor.finish(), replacement.finish()]
        assert (woken.code, "committed 3" in woken.output, "weights" in woken.output) == (1, False, False)
        assert "the job has given up on this process" in woken.output
        assert len({result.output.split()[-1] for result in results}) == 1
        [incident] = controller.finish().incidents
        assert (incident["cause"], incident["step"]) == ("rank 1 was frozen or cut off for 5 s", 3)


def test_ranks_blocked_in_different_groups_are_freed_and_one_whose_abort_hangs_is_replaced(tmp_path):
    setup = """
groups = [dist.new_group([0, 3]), dist.new_group([1, 3])]
if job.rank == 1 and first:
    ttp.torch.gloo.cut = lambda communicators: time.sleep(600)
"""
    body = """if (job.rank, step.index, first) == (3, 2, True):
            os.kill(os.getpid(), 19)
        for group in groups:
            dist.all_reduce(torch.ones(1), group=group) if group != dist.GroupMember.NON_GROUP_MEMBER else None"""
    result = run_ttp(tmp_path, tiny(tmp_path, setup, body), env=QUICK | {"TTP_PHASE_TIMEOUT": "3"})
    assert (result.code, len(set(re.findall(r"weights (\w+)", result.output)))) == (0, 1)
    [incident] = result.incidents
    assert (
        incident["cause"]
        == "rank 3 was frozen or cut off for 3 s, rank 1 could not stop (its stop handler did not return)"
    )


def test_hangs_are_named_with_phase_and_stack_and_a_declared_phase_is_spared(rig):
    faults = ["sleep:2:2:data", "skip:2:4:barrier", "declared:1:6:between", "gil:3:9:forward"]
    result = rig.run_exactly(*faults, options="--workers 0 --with barrier", flags=["--hang-timeout=3"])
    asleep, skipped, gil = result.incidents
    warning = r"possible hang: rank 2 is stuck in data loading at step 2; ranks 0, 1, 3 waited [\d.]+ s in broadcast"
    assert re.search(warning + r".*\nStack of rank 2 (.|\n)*in __getitem__", result.output)
    assert (asleep["ranks"], asleep["strategy"], "in __getitem__" in asleep["traceback"]) == ([2], "replace", True)
    assert (skipped["ranks"], skipped["strategy"]) == ([2], "retry")
    assert "rank 2 called ttp's exchange before an update where ranks 0, 1, 3 called barrier" in skipped["cause"]
    assert gil["cause"].startswith("rank 3 hung with the GIL held")
    assert rig.process_counts() == [1, 1, 2, 2]


@pytest.mark.thorough
def test_the_hang_timeout_is_the_groups_and_needs_a_waiting_peer(tmp_path):
    setup = "job.every(4, lambda: time.sleep(4))"
    inject = "--inject=hang when rank=0 and step=2; hang at repair when rank=2"
    result = run_ttp(tmp_path, inject, tiny(tmp_path, setup, timeout=3), ranks=3)
    [incident] = result.incidents
    assert (result.code, re.findall(r"rank (\d) hung in (.+?) at", incident["cause"])) == (
        0,
        [("0", "the step"), ("2", "a recovery")],
    )


def test_a_collective_of_the_wrong_size_is_named(tmp_path):
    body = """wrong = (job.rank, step.index) == (2, 3) and not os.path.exists("once") and open("once", "w")
        dist.all_reduce(torch.ones(7 if wrong else 5000))"""
    result = run_ttp(tmp_path, "--hang-timeout=3", tiny(tmp_path, body=body))
    assert result.code == 0
    assert re.search(r"skipped or mismatched: .*called allreduce of \d+ float32", result.incidents[0]["cause"])
    assert "rank 2 " in result.incidents[0]["cause"]


def test_a_slow_rank_is_named_and_those_that_wait_for_it_are_not(tmp_path):
    body = "time.sleep(0.06 if job.rank == 2 else 0.02)"
    with start_ttp(tmp_path, tiny(tmp_path, body=body, steps=10**6), env=QUICK) as command:
        command.wait_for_output("straggler")
        command.process.send_signal(signal.SIGINT)
        result = command.finish()
    assert re.findall(r"straggler: rank (\d+) on \S+ is slow, not stuck", result.output) == ["2"]
    assert [incident["strategy"] for incident in result.incidents] == ["save"]
