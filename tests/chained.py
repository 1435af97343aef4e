"""Runs tests/scripts/chain.py on several hosts, and checks every step that any rank commits."""

import hashlib
import json
import os
import re
import signal
import struct
import subprocess
from collections import defaultdict

from processes import BIN, ROOT, SCRIPTS, wait_until

from ttp.storage.run_dir import RunDir

CHAIN = SCRIPTS / "chain.py"
ENV = {"PYTHONPATH": str(ROOT / "examples"), "TTP_SILENCE_TIMEOUT": "3", "TTP_HEARTBEAT_INTERVAL": "0.25"}
ENV["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")


class Chained:
    def __init__(self, directory, network=None):
        self.directory, self.network, self.run_dir = directory, network, RunDir(directory / "run")
        self.env, self.flags, self.arguments, self.size = dict(ENV), [], [], 0
        self.hosts, self.launchers = [], {}

    def start(self, nodes, spares=0, each=1, flags=(), arguments=()):
        """The first host has the leader, and the hosts take the ranks in their order."""
        self.hosts = [self.network.add(f"n{number}") for number in range(nodes + spares)]
        self.size, self.arguments = nodes * each, arguments
        self.flags = [
            f"--nnodes={nodes}",
            f"--nproc-per-node={each}",
            f"--rdzv-endpoint={self.hosts[0].address}",
            *flags,
        ]
        for number, host in enumerate(self.hosts):
            self.launch(host, f"--node-rank={number}")
        for host in self.hosts[nodes:]:
            self.launchers[host].wait_for_output(f"node {host.name} has joined as a spare")
        self.wait_for_backups(min(2, nodes + spares - 1))
        self.wait_for_steps()
        return self.hosts

    def launch(self, host, *flags):
        command = [BIN / "ttp", "run", "--run-dir=run", *self.flags, *flags, CHAIN, *self.arguments]
        self.launchers[host] = host.start(self.directory, *command, env=self.env)
        return self.launchers[host]

    def operate(self, host, *arguments):
        command = [*host.enter, BIN / "ttp", *arguments, "--run-dir=run", "--json"]
        return json.loads(
            subprocess.run(
                command, cwd=self.directory, env=os.environ | self.env, capture_output=True, timeout=120
            ).stdout
        )

    def controllers(self):
        mark = self.run_dir.checkpoints / ".run.json"
        return json.loads(mark.read_text())["controllers"] if mark.exists() else []

    def wait_for_backups(self, count, without=()):
        def settled():
            found = self.controllers()
            return len(found) == count + 1 and not any(each.startswith(tuple(without)) for each in found) and found

        return wait_until(settled, f"{count} backups")

    def commits(self):
        path = self.directory / "commits"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(step), int(gen), int(rank), host, state) for step, gen, rank, host, state in map(str.split, lines)]

    def wait_for_steps(self, ranks=None, steps=3):
        """Until these ranks have all committed more. Returns the host of each."""
        known, ranks = len(self.commits()), range(self.size) if ranks is None else ranks

        def hosts():
            found = defaultdict(list)
            for _, _, rank, host, _ in self.commits()[known:]:
                found[rank].append(host)
            return all(len(found[rank]) >= steps for rank in ranks) and [found[rank][-1] for rank in ranks]

        return wait_until(hosts, f"steps on ranks {list(ranks)}")

    def incidents(self):
        return self.run_dir.read_incidents()[0]

    def wait_for_incident(self, number):
        return wait_until(lambda: self.incidents()[number - 1 :], f"incident {number}")[0]

    def kill_rank(self, rank):
        os.kill(int((self.directory / f"pid-{rank}").read_text()), signal.SIGKILL)

    def fail(self, rank, how=""):
        (self.directory / "fail").write_text(how)
        (self.directory / "fail").rename(self.directory / f"fail-{rank}")

    def block(self, place):
        (self.directory / f"at-{place}").unlink(missing_ok=True)
        (self.directory / f"block-{place}").touch()

    def wait_at(self, place):
        wait_until((self.directory / f"at-{place}").exists, place)

    def unblock(self, place):
        (self.directory / f"block-{place}").unlink()

    def finish(self, *commands):
        """Ends training. These must exit with 0, and every step must have had the bits of a run with no fault."""
        (self.directory / "finish").touch()
        results = [self.launchers.get(each, each).finish() for each in commands]
        assert [result.code for result in results] == [0] * len(results)
        finished = {int(step) for result in results for step in re.findall(r"finished at step (\d+)", result.output)}
        assert finished == {self.commits()[-1][0]}
        self.check_commits()

    def check_commits(self):
        commits, chain = self.commits(), [bytes(32)]
        for step in range(1, max(commits)[0] + 1):
            parts = struct.pack(f"{self.size}q", *(step * (rank + 1) for rank in range(self.size)))
            chain.append(hashlib.sha256(chain[-1] + parts).digest())
        assert all(state == chain[step].hex() for step, *_, state in commits)
        # A rank that was cut off may finish the step in flight when its peers' last packets arrive, and no later one.
        first_steps = {}
        for step, generation, *_ in commits:
            first_steps.setdefault(generation, step)
            assert all(step <= first for newer, first in first_steps.items() if newer > generation)
