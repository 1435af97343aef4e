import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from processes import BIN, Command, write
from slurm_cluster import Slurm
from submitting import AWKWARD, SIDE_ROLE, poll


@pytest.fixture
def slurm(place):
    home = Path(tempfile.mkdtemp(prefix="slurm-"))  # A socket's path must be short.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    cluster = Slurm(home, 17000 + 10 * worker)
    place.env |= cluster.env
    yield cluster
    for output in place.directory.rglob("slurm-*.out"):
        print(output.name, output.read_text(), sep="\n")
    cluster.close()
    shutil.rmtree(home)


def test_lost_nodes_are_replaced_through_slurm(slurm, place, digest):
    """The spare takes the first one's rank, and the node that Slurm sends takes the second's."""
    job = place.submit(
        "slurm",
        *place.training(
            "--spare-nodes=1",
            f"--side-role={SIDE_ROLE}",
            "--rank-env=1:TEST_OWN=x",
            "--side-role=crasher=false",
            "--max-replacements=2",
            "--sbatch-option=--comment=own",
        ),
    )
    with place.follow(job) as following:
        status = place.wait_for_nodes(3)
        assert json.loads(place.ttp("submit", "status", "--json", job))["job"]["world_size"] == 2
        slurm.power_off(slurm.node_of(status.ranks[1].pid))
        status = place.wait_for_nodes(3, incidents=1, after=status.step)
        slurm.power_off(slurm.node_of(status.ranks[1].pid))
        status = place.wait_for_nodes(2, incidents=2, after=status.step)
        assert slurm.node_of(status.ranks[1].pid) == "n4"
        following.wait_for_output("asked Slurm for a node", 2)
        place.hurry()
        result = following.finish()
    assert result.code == 0
    assert ("takes its place" in result.output, result.output.count("asked Slurm for a node")) == (False, 2)
    assert "crasher-0 exited with status 1; starting it again in 2 s" in result.output
    assert result.output.count("incident 2: node") == result.output.count("trained from step 0 to 500") == 1
    assert [each.strategy for each in place.incidents()] == ["replace"] * 2
    logs = place.ttp("submit", "logs", job)
    started = place.check_logs(logs, digest, processes=4)
    assert [[each.get("TEST_OWN") for each in started[rank]] for rank in (0, 1)] == [[None], ["x"] * 3]
    cluster = json.loads(started[0][0]["TTP_CLUSTER"])
    assert f"[server 0] serving as server 0 at {cluster['server'][0]}" in logs
    assert (len(cluster["worker"]), started[1][0]["TTP_ROLE_INDEX"]) == (2, "1")
    assert started[0][0]["TTP_TENSORBOARD_DIR"] == str(place.run_dir.path / "tensorboard" / "training")
    poll(lambda: not slurm.processes() and not slurm.run("squeue", "-h", "-t", "pending,running"), "an empty queue")


def test_a_preemption_saves_requeues_and_resumes(slurm, place, digest):
    job = place.submit("slurm", *place.training("--queue=low"))
    with place.follow(job) as following:
        place.wait_for_nodes(2, after=2)
        slurm.run("sbatch", "--partition=high", "--nodes=4", "--wrap=true")
        slurm.start_when_requeued(job)
        (saved,) = place.incidents()
        assert (saved.strategy, saved.category, saved.step > 2) == ("save", "request", True)
        place.hurry()
        result = following.finish()
    assert (result.code, f"trained from step {saved.step} to 500" in result.output) == (0, True)
    place.check_logs(place.ttp("submit", "logs", job), digest, processes=4)


def test_the_job_outlives_the_node_with_its_batch_script(slurm, place, digest):
    job = place.submit("slurm", *place.training("--spare-nodes=1"))
    with place.follow(job) as following:
        status = place.wait_for_nodes(3, after=2)
        slurm.wait_for_deputy()
        slurm.power_off(slurm.run("squeue", "-h", "-j", job, "-o", "%B"))
        place.wait_for_nodes(3, incidents=1, after=status.step)
        place.hurry()
        result = following.finish()
    assert (result.code, "n3 takes its place" in result.output, "from step 0 to 500" in result.output) == (
        0,
        True,
        True,
    )
    place.check_logs(place.ttp("submit", "logs", job), digest, processes=3)


def test_two_nodes_that_lose_the_leader_are_saved_and_requeued(slurm, place, digest):
    job = place.submit("slurm", *place.training("--env=TTP_QUORUM_TIMEOUT=1"))
    with place.follow(job) as following:
        status = place.wait_for_nodes(2, after=2)
        slurm.wait_for_deputy()
        slurm.power_off("n1")
        slurm.start_when_requeued(job)
        place.hurry()
        result = following.finish()
    assert result.code == 0
    assert int(re.search(r"trained from step (\d+) to 500", result.output)[1]) >= status.step
    place.check_logs(place.ttp("submit", "logs", job), digest, processes=4)


def test_the_notice_before_the_time_limit_requeues_a_job_with_a_frozen_node(slurm, place):
    job = place.submit("slurm", *place.training("--spare-nodes=1", "--max-replacements=0"))
    place.wait_for_nodes(3, after=2)
    for process in slurm.processes("n3"):
        if "task" in process.cmdline():
            process.suspend()
    slurm.run("scancel", "--signal=USR1", job)
    poll(lambda: "Restarts=1" in slurm.run("scontrol", "show", "job", job), "the requeue")
    assert place.incidents()[-1].strategy == "save"


def test_a_cancelled_job_is_saved_and_stays_cancelled(slurm, place):
    job = place.submit("slurm", *place.training(f"--side-role={SIDE_ROLE}"))
    step = place.wait_for_nodes(2).step
    assert "a job still runs" in place.ttp("submit", "slurm", *place.training(), code=2)
    place.ttp("submit", "cancel", job)
    poll(lambda: place.state(job) == "cancelled" and not slurm.processes(), "the end")
    assert place.incidents()[-1].step >= step
    assert not slurm.run("squeue", "-h")


def test_what_a_dry_run_prints_is_what_is_submitted_and_a_failure_is_the_result(slurm, place):
    write(place.directory, "import sys\nprint(sys.argv[1:])\nraise ValueError('no data')")
    job = 'script = "script.py"\nnnodes = 2\nmemory = "1G"\ntime = "1h"\nrun-dir = "a run, 100%j"\n'
    job += f"arguments = {json.dumps(AWKWARD)}\n[side_roles.judge]\ncommand = 'sleep 600'\ncpus = 2"
    write(place.directory, job, "job.toml")
    shown = place.ttp("submit", "slurm", "--dry-run", "--file=job.toml")
    assert not (place.directory / "a run, 100%j").exists()
    spy = write(
        place.directory, f'#!/bin/sh\nprintf "%s\\n" "$@" >>"$0.$$"\nexec {shutil.which("sbatch")} "$@"', "spy/sbatch"
    )
    spy.chmod(0o755)
    place.env["PATH"] = f"{spy.parent}:{os.environ['PATH']}"
    output = place.ttp("submit", "slurm", "--follow", "--file=job.toml", code=1)
    assert "ValueError: no data" in output
    assert str(AWKWARD) in place.ttp("submit", "logs", output.split()[0])
    (sent,) = (text for path in spy.parent.glob("sbatch.*") if "slurm_keeper" in (text := path.read_text()))
    printed = subprocess.check_output(["sh", "-c", f'sbatch() {{ printf "%s\\n" "$@"; }}\n{shown}'], text=True)
    assert re.sub(r"-[0-9a-f]{6}\b", "", printed) == re.sub(r"-[0-9a-f]{6}\b", "", sent)
    poll(lambda: not slurm.run("squeue", "-h"), "an empty queue")


def test_under_srun_ttp_run_needs_no_address_or_rank(slurm, place):
    write(place.directory, "import os\nprint(*map(os.getenv, ('RANK', 'WORLD_SIZE', 'SLURMD_NODENAME')))")
    run = ("srun", "sh", "-ec", '"$@"; "$@"', "twice", BIN / "ttp", "run", "--nproc-per-node=2", "script.py")
    with Command(place.directory, "salloc", "--nodes=3", *run, env=place.env) as command:
        result = command.finish()
    assert result.code == 0
    assert sorted(re.findall(r"^\d 6 n\d$", result.output, re.MULTILINE)) == sorted(
        [f"{r} 6 n{r // 2 + 1}" for r in range(6)] * 2
    )
    _, run_dir = (place.directory / "ttp-runs").iterdir()
    assert len(subprocess.check_output([BIN / "ttp", "logs", f"--run-dir={run_dir}"]).splitlines()) == 6
