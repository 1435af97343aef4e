"""Slurm with four nodes, all on this machine."""

import contextlib
import os
import socket
import subprocess

import psutil
from processes import Command, wait_until
from submitting import kill_all, poll

NODES = ("n1", "n2", "n3", "n4")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdSpoolDir={home}/spool-%n
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-4] NodeHostname={host} NodeAddr=127.0.0.1 Port=[{first}-{last}] CPUs=4 RealMemory=8000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=30
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=off
"""


class Slurm:
    def __init__(self, home, port):
        self.home, self.env, self._stack = home, {"SLURM_CONF": str(home / "slurm.conf")}, contextlib.ExitStack()
        text = CONFIGURATION.format(host=socket.gethostname(), home=home, port=port, first=port + 1, last=port + 4)
        (home / "slurm.conf").write_text(text)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(64))
        files = (f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "log", "seed"))
        self._start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        wait_until((home / "munge.socket").exists, "munged")
        self._start("slurmctld", "-D", "-c")
        self._daemons = {node: self._start("slurmd", "-D", "-N", node) for node in NODES}
        poll(lambda: self.run("sinfo", "-h", "-p", "low", "-o", "%t %D", check=False) == "idle 4", "Slurm's nodes")

    def _start(self, *command):
        return self._stack.enter_context(Command(self.home, *command, env=self.env))

    def run(self, *command, check=True):
        done = subprocess.run(command, cwd=self.home, env=os.environ | self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def processes(self, node=None):
        """Those of its jobs."""
        found = [(process, process.info["environ"] or {}) for process in psutil.process_iter(["environ"])]
        own = [(process, env.get("SLURMD_NODENAME")) for process, env in found if self.env.items() <= env.items()]
        tasks = {process for process, name in own if name and node in (None, name)}
        for task in list(tasks):
            with contextlib.suppress(psutil.NoSuchProcess):
                tasks.update(parent for parent in task.parents() if parent.name() == "slurmstepd")
        return list(tasks)

    def node_of(self, pid):
        return psutil.Process(pid).environ()["SLURMD_NODENAME"]

    def power_off(self, node):
        """Marking it down stands for SlurmdTimeout."""
        kill_all([*self._daemons[node].family(), *self.processes(node)])
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=dead")

    def wait_for_deputy(self):
        def started():
            others = (each for node in NODES[1:] for each in self.processes(node))
            with contextlib.suppress(psutil.NoSuchProcess):
                return any("ttp.submit.slurm_keeper" in each.cmdline() for each in others)

        poll(started, "the keeper's deputy")

    def start_when_requeued(self, job):
        """Slurm would hold it for two minutes. In the second of the requeue, its credential is still revoked."""
        poll(lambda: self.run("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "the requeue")
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")

    def close(self):
        kill_all(self.processes())
        self._stack.close()
