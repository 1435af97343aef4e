"""Faults in set-up, in a recovery and outside a step: field cases 9, 10 and 15."""

import json

import pytest
from processes import run_ttp, write


def test_survivors_outlive_a_loss_in_set_up_and_in_each_phase_of_a_recovery(rig):
    inject = """kill at set-up when rank=3; kill when rank=1 and step=2; kill at repair when rank=0 and step=2;
        kill when rank=1 and step=5; kill at repair when rank=1 and step=5;
        exit when rank=0 and step=7; kill at rebuild when rank=3 and step=7;
        oom when rank=1 and step=9; kill at stop when rank=3 and step=9; exception at rollback when rank=0 and step=9;
        uce-intact at epoch-start when epoch=2 and rank=2; kill at resume when rank=1 and step=10"""
    result = rig.run_exactly("kill:0:-1:early", "kill:1:-1:late", inject=inject)
    assert rig.process_counts()[2] == 1
    assert [incident["step"] for incident in result.incidents] == [0, 2, 5, 7, 9, 10]


def test_a_set_up_that_cannot_be_repeated_alike_starts_all_ranks_again(tmp_path):
    script = """
        import os, torch, ttp.torch
        job = ttp.torch.init()
        shared = ["settings", os.urandom(4).hex()]
        torch.distributed.broadcast_object_list(shared)
        job.protect(counts={})
        for step in job.steps(2):
            with step:
                pass
        print("sum", shared)
    """
    result = run_ttp(tmp_path, "--inject=kill at set-up when rank=0", write(tmp_path, script), ranks=2)
    assert (result.code, "all ranks started again" in result.output) == (0, True)
    assert len({line for line in result.output.splitlines() if line.startswith("sum")}) == 1


def test_faults_between_steps_and_in_the_export_lose_no_step(rig):
    result = rig.run_exactly("lose:0:5:between", "oom:2:8:between", "kill:0:12:results")
    expected = [("replace", 6), ("replace", 9), ("reload", 12)]
    assert [(incident["strategy"], incident["step"]) for incident in result.incidents] == expected


def test_an_error_that_meets_each_replacement_between_steps_ends_the_job(tmp_path):
    script = """
        import ttp.torch
        job = ttp.torch.init()
        job.protect(counts={})
        for step in job.steps(9):
            if (job.rank, step.index) == (1, 4):
                raise ConnectionError("the data server is down")
            with step:
                pass
    """
    result = run_ttp(tmp_path, write(tmp_path, script), ranks=2)
    assert (result.code, result.checkpoints) == (1, ["step-000000004"])
    assert "3 processes in a row have failed as rank 1" in result.output


@pytest.mark.thorough
def test_a_script_may_end_with_os_exit(rig):
    assert rig.run_exactly(limit="--with quick-exit").incidents == []


def test_a_crash_after_the_script_has_ended_is_no_failure(tmp_path):
    script = """
        import atexit, os, torch, ttp.torch
        atexit.register(os.kill, os.getpid(), 9)
        job = ttp.torch.init()
        job.protect(count=(count := torch.zeros(1)))
        for step in job.steps(9):
            if count == 4:
                break
            with step:
                count += 1
    """
    result = run_ttp(tmp_path, write(tmp_path, script), ranks=2)
    assert (result.code, result.incidents, result.checkpoints) == (0, [], ["step-000000004"])
    assert "after its work was complete" in result.output


def test_the_failure_budget_ends_the_job_with_state_saved(rig):
    result = rig.run("kill:0:2:forward", "raise:1:4:forward", "kill:2:6:forward", flags=["--failure-budget=50%/1h"])
    assert (result.code, result.checkpoints) == (1, ["step-000000006"])
    assert "the failure budget of 2 in 3600 s is spent" in result.output


@pytest.mark.thorough
def test_two_hundred_repairs_leak_nothing(tmp_path):
    script = """
        import json, resource, psutil, torch, ttp.torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        job = ttp.torch.init()
        pair = torch.distributed.new_group([0, 1])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(200, 200))
        optimizer = torch.optim.AdamW(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        me = psutil.Process()
        for step in job.steps(401, data=torch.utils.data.DataLoader(torch.ones(500, 200), num_workers=1)):
            with step:
                model(step.batches[0]).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            if step.committed and step.index in (100, 400):
                with open(f"use-{job.rank}-{step.index}", "w") as file:
                    json.dump([me.num_fds(), me.num_threads(), len(me.children()), me.memory_info().rss >> 20], file)
    """
    inject = "--inject=uce-lost at backward when rank=1 and step%2=1 and probability=1 always"
    result = run_ttp(tmp_path, inject, write(tmp_path, script), ranks=3)
    assert (result.code, [incident["strategy"] for incident in result.incidents]) == (0, ["retry"] * 200)
    for rank in range(3):
        early, late = (json.loads((tmp_path / f"use-{rank}-{step}").read_text()) for step in (100, 400))
        assert all(after <= before + slack for before, after, slack in zip(early, late, (16, 16, 0, 25), strict=True))
