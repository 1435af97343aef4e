"""What each scheduler's back end does, and what they share."""

import abc
import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from ttp.core.messages import REQUEUE_EXIT_CODE
from ttp.errors import TtpError, UsageError
from ttp.submit.bundle import Bundle
from ttp.submit.description import Description

RETRY_EXIT_CODE = 3  # of a task that has failed by itself, while the job may go on
FINAL_EXIT_CODES = (0, 1, 2)
_COMMAND_S = 120


@dataclass(frozen=True)
class State:
    word: Literal["pending", "running", "finished", "failed", "cancelled"]
    detail: str = ""

    @property
    def ended(self) -> bool:
        return self.word not in ("pending", "running")


class Scheduler(abc.ABC):
    shares_files: ClassVar[bool] = False  # The nodes see what this machine does.

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.job = bundle, bundle.job

    @classmethod
    @abc.abstractmethod
    def complete(cls, job: Description) -> Description:
        """Fills in the defaults that depend on this machine, and refuses what the scheduler cannot do."""

    @abc.abstractmethod
    def show(self) -> str:
        """What `submit` would send."""

    @abc.abstractmethod
    def submit(self) -> str:
        """Returns the job's id."""

    @abc.abstractmethod
    def state(self, job_id: str) -> State: ...

    @abc.abstractmethod
    def cancel(self, job_id: str) -> None:
        """The job is saved first."""

    @abc.abstractmethod
    def output(self, job_id: str) -> Iterator[str]:
        """Each item is what the tasks have printed since the last. It never ends, and never waits."""

    def run_near_files(self, arguments: Sequence[str]) -> str:
        """The output of a ttp command, run where the run directory can be read."""
        raise UsageError(f"{self.job.run_dir} is gone, or is not mounted here. Try on a node of the cluster.")


def task_command(python: str, directory: str, role: str) -> list[str]:
    return [python, "-P", "-m", "ttp", "task", directory, role]


class Restarts:
    """Which tasks to start again. Being preempted costs a task nothing."""

    def __init__(self, limit: int) -> None:
        self.left = limit

    def allow(self, code: int | None) -> bool:
        """`code` is None for a task that was lost with its node."""
        if code == REQUEUE_EXIT_CODE or code in FINAL_EXIT_CODES:
            return code == REQUEUE_EXIT_CODE
        allowed, self.left = self.left > 0, max(0, self.left - 1)
        return allowed


def say(text: str) -> None:
    """From a keeper or a driver, whose own output may have been lost with a node."""
    with contextlib.suppress(OSError):
        print(f"ttp: {text}", file=sys.stderr, flush=True)


def call(command: Sequence[str], text: str = "", environment: Mapping[str, str] | None = None) -> str:
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]} is not on PATH. Install it, or run this where it is.")
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            timeout=_COMMAND_S,
        )
    except subprocess.TimeoutExpired:
        raise TtpError(f"{command[0]} gave no answer within {_COMMAND_S} s. Check that the scheduler is up.") from None
    if done.returncode:
        raise TtpError(f"{command[0]} failed: {done.stderr.strip()[-2000:]}")
    return done.stdout
