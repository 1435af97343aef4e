"""A user who submits jobs from one directory."""

import contextlib
import json
import os
import re
import subprocess
import time

import psutil
from processes import BIN, LIMIT_S, SCRIPTS, Command, wait_until

from ttp.engine import Engine
from ttp.errors import TtpError
from ttp.storage.run_dir import RunDir

AWKWARD = [
    "two words",
    "$(touch made) `touch made` $HOME",
    "'; touch made #\n#SBATCH -N9",
    '"%j" \\ {{x}}',
    "",
    "--",
    "é",
]
SIDE_ROLE = "server=sh -c 'echo serving as $TTP_ROLE $TTP_ROLE_INDEX at $TTP_HOST:$TTP_PORT; exec sleep 600'"


def poll(condition, what):
    """For conditions that are costly to look at."""
    return wait_until(lambda: condition() or time.sleep(0.2), what)


def _depth(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return len(process.parents())
    return 0


def kill_all(processes):
    """Children first, as the kernel wakes a stopped orphan with SIGHUP."""
    processes = sorted(processes, key=_depth, reverse=True)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


class Workplace:
    def __init__(self, directory, model_zip):
        self.directory, self.model_zip, self.run_dir = directory, model_zip, RunDir(directory / "run")
        self.env = {"XDG_STATE_HOME": str(directory / "state")}

    def ttp(self, *arguments, code=0):
        command = [BIN / "ttp", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.directory, env=os.environ | self.env, capture_output=True, text=True, timeout=LIMIT_S
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout if code == 0 else done.stdout + done.stderr

    def training(self, *flags, run_dir=None):
        """The flags and script of a job with two nodes of one rank."""
        settings = {"TEST_SIGNALS": self.directory, "TTP_SILENCE_TIMEOUT": 3, "TTP_HEARTBEAT_INTERVAL": 0.25}
        return [
            *(f"--run-dir={run_dir or self.run_dir.path}", "--nnodes=2", "--spares=0", "--grace=30"),
            *(f"--env={name}={value}" for name, value in settings.items()),
            *(f"--py-files={self.model_zip}", "--env=OMP_NUM_THREADS=1", *flags, SCRIPTS / "scheduled.py", *AWKWARD),
        ]

    def submit(self, *arguments):
        return self.ttp("submit", *arguments).strip()

    def follow(self, job):
        return Command(self.directory, BIN / "ttp", "submit", "follow", job, env=self.env)

    def state(self, job):
        return json.loads(self.ttp("submit", "status", "--json", job))["state"]

    def wait_for(self, what, condition):
        """Returns the first status of a job in training of which it holds."""

        def look():
            with contextlib.suppress(TtpError, TimeoutError), Engine(self.run_dir.path, timeout=2) as engine:
                status = engine.status()
                return status.stage == "training" and condition(status) and status

        return poll(look, what)

    def wait_for_nodes(self, count, *, incidents=0, after=0):
        """Until all have their places, and the job has trained beyond that step."""

        def settled(status):
            live = [node for node in status.nodes if node.state in ("active", "spare")]
            whole = status.training_ranks == status.world_size and status.incidents >= incidents
            return whole and len(live) == count and len(status.controllers) == min(3, count) and status.step > after

        return self.wait_for(f"{count} nodes", settled)

    def incidents(self):
        return self.run_dir.read_incidents()[0]

    def hurry(self):
        (self.directory / "hurry").touch()

    def check_logs(self, logs, digest, *, processes):
        """Returns what each process said of itself, by rank."""
        started = {0: [], 1: []}
        for rank, facts in re.findall(r"^\[rank (\d)\] started (.*)$", logs, re.MULTILINE):
            started[int(rank)].append(json.loads(facts))
        assert sum(map(len, started.values())) >= processes
        assert all(
            each["arguments"] == AWKWARD and each["TTP_ROLE"] == "worker" for r in started.values() for each in r
        )
        assert re.findall(r"^\[rank (\d)\] digest (\w+)$", logs, re.MULTILINE) == [("0", digest), ("1", digest)]
        assert not list(self.directory.rglob("made"))
        return started
