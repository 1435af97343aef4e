"""Faults that users of other systems have reported."""

import os
import signal
import sys

import psutil
import pytest
from processes import BIN, Command, start_ttp, wait_until, write


def test_the_data_position_of_a_stateful_loader_is_recovered(rig):
    result = rig.run_exactly("kill:1:3:gradients", options="--loader stateful --steps 5")
    assert [(incident["step"], incident["steps_redone"]) for incident in result.incidents] == [(3, 1)]
    assert sorted(index for rank in rig.results() for index in rank["seen"]["indices"]) == list(range(80))


def test_a_replacement_in_mid_warm_up_gets_each_groups_learning_rate(rig):
    rig.run_exactly("kill:2:6:forward", options="--steps 26")
    assert len({tuple(rank["seen"]["rates"][6]) for rank in rig.results()}) == 1  # at the first step back
    rates = {tuple(group["lr"] for group in rank["optimizer"]["param_groups"]) for rank in rig.results()}
    [(first, second)] = rates
    assert first < second < 0.02


def test_a_replacement_takes_over_ddps_rebuilt_buckets(rig):
    rig.run_exactly("kill:3:5:forward")
    before, after = rig.results()[3]["buckets"]
    assert len(after) > 2
    assert after != before


FORKING = """
    import os, time, torch, ttp.torch
    from torch.utils.data import DataLoader

    job = ttp.torch.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(202, data=DataLoader(torch.ones(2, 2), num_workers=2)):
        with step:
            model(step.batches[0]).sum().backward()
            if (job.rank, step.index) == (1, 200) and not os.path.exists("victim"):
                if os.fork() == 0:  # Like a loader, it inherits every socket; unlike one, it never notices.
                    time.sleep(600)
                with open("victim", "w") as file:
                    print(os.getpid(), file=file)
                time.sleep(600)
            optimizer.step()
            optimizer.zero_grad()
"""
FAST_HEARTBEATS = {"TTP_HEARTBEAT_INTERVAL": "0.05"}


def kill_victim(directory):
    path = directory / "victim"
    pid = int(wait_until(lambda: path.exists() and path.read_text(), "100 epochs"))
    os.kill(pid, signal.SIGKILL)


@pytest.mark.thorough
def test_forked_workers_cause_no_hang_noise_or_orphans(tmp_path):
    with start_ttp(tmp_path, write(tmp_path, FORKING), ranks=2, env=FAST_HEARTBEATS) as command:
        kill_victim(tmp_path)
        result = command.finish()
    assert result.code == 0
    expected = [
        "run directory",
        "status page",
        "protecting model, optimizer",
        "incident 1: rank 1 was killed by SIGKILL",
        "trained from",
        "the newest",
    ]
    lines = result.output.splitlines()
    assert all(line.startswith(f"ttp: {start}") for line, start in zip(lines, expected, strict=True))


@pytest.mark.thorough
def test_a_death_is_seen_without_a_launcher_though_a_child_lives_on(tmp_path):
    script = write(tmp_path, FORKING.replace("202", "4").replace("200", "2"))
    flags = ["--run-dir=run", "--world-size=2", "--strategies=save"]
    with Command(tmp_path, BIN / "ttp-controller", *flags, env=FAST_HEARTBEATS) as controller:
        controller.wait_for_output("listening on")
        env = {"WORLD_SIZE": "2", "TTP_RUN_DIR": "run"}
        with (
            Command(tmp_path, sys.executable, script, env=env | {"RANK": "0"}) as survivor,
            Command(tmp_path, sys.executable, script, env=env | {"RANK": "1"}) as victim,
        ):
            kill_victim(tmp_path)
            assert controller.finish().checkpoints == ["step-000000002"]
            assert survivor.finish().code == 1
            assert victim.family()


def test_a_one_node_job_listens_on_loopback_only(tmp_path):
    with start_ttp(
        tmp_path, write(tmp_path, FORKING.replace("200", "2")), ranks=2, env={"GLOO_SOCKET_IFNAME": ""}
    ) as run:
        wait_until((tmp_path / "victim").exists, "training")
        family = {process.pid for process in run.family()}
        listening = [c.laddr.ip for c in psutil.net_connections() if c.pid in family and c.status == "LISTEN"]
        assert len(listening) >= 4
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
