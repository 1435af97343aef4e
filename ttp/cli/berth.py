"""A task's place among those that a scheduler has started for one job."""

import contextlib
import itertools
import math
import os
import random
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ttp.cli.terminal import say
from ttp.errors import TtpError, UsageError
from ttp.storage.task_book import WORKER, TaskBook
from ttp.wire import addresses

POLL_S = 0.25
_QUIET_S = 10
_PORTS = range(20_000, 29_000)  # below those that the kernel gives to outgoing connections


@dataclass(frozen=True)
class Berth:
    book: TaskBook
    role: str
    index: int
    host: str
    workers: int  # with the spare nodes

    def enter(self, port: int | None = None) -> int:
        """Returns its port, which is that of the task that it replaces if it can be."""
        self.check()
        earlier = self.book.addresses()[self.role].get(self.index)
        port = port or _free_port(addresses.split_address(earlier)[1] if earlier else None)
        self.book.enter(self.role, self.index, addresses.join_address(self.host, port))
        return port

    def meet(self, counts: Mapping[str, int], timeout_s: float) -> dict[str, list[str]]:
        """Waits for the first so many tasks of each role, and returns their addresses."""
        began_s, quiet_s = time.monotonic(), float(_QUIET_S)
        while True:
            self.check()
            found = self.book.addresses()
            missing = [f"{role} {i}" for role, count in counts.items() for i in range(count) if i not in found[role]]
            if not missing:
                return {role: [found[role][index] for index in range(count)] for role, count in counts.items()}
            names = missing[0] + f" and {len(missing) - 1} more" * (len(missing) > 1)
            if (waited_s := time.monotonic() - began_s) > timeout_s:
                raise TtpError(
                    f"{names} did not appear in {self.book.path} within {timeout_s:g} s. Check that all nodes share "
                    "the run directory and that the scheduler starts them, or raise --rdzv-conf join_timeout."
                )
            if waited_s > quiet_s:
                say(f"waiting for {names} to appear in {self.book.path}")
                quiet_s = math.inf
            time.sleep(POLL_S)

    def check(self) -> None:
        if (code := self.book.result()) is not None:
            say(f"{self.role} {self.index} is not needed, as the job has {'failed' if code else 'finished'}")
            raise SystemExit(code)


@dataclass(frozen=True)
class SlurmStep:
    """Of `srun ttp run`."""

    run: str  # the same after a requeue, which then resumes
    name: str  # unlike that of any other step, or of this one before a requeue
    index: int
    tasks: int

    @classmethod
    def find(cls) -> Self | None:
        """None in a batch script itself, and in an interactive shell."""
        names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        job, step, index, tasks = values = [os.environ.get(name, "") for name in names]
        if "SLURM_PTY_PORT" in os.environ or not all(map(str.isdecimal, values)):
            return None
        restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
        return cls(f"slurm-{job}.{step}", f"slurm-{job}.{step}-{restarts}", int(index), int(tasks))

    def berth(self, run_dir: Path | None, host: str | None) -> tuple[Berth, Path]:
        """And the run directory. A task may run several jobs in turn, and each has its own."""
        for turn in itertools.count(1):
            suffix = f"-{turn}" * (turn > 1)
            directory = (run_dir or Path("ttp-runs", self.run + suffix)).absolute()
            if (book := TaskBook(directory / "submissions" / (self.name + suffix) / "tasks")).claim(self.index):
                break
        return Berth(book, WORKER, self.index, host or socket.gethostname(), self.tasks), directory


def _free_port(preferred: int | None) -> int:
    for port in filter(None, (preferred, *random.SystemRandom().sample(_PORTS, 100))):
        with contextlib.suppress(OSError):
            return addresses.free_port("", port)
    raise UsageError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free here. Free some of them.")
