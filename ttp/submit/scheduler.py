"""What each scheduler's back end does, and what they share."""

import abc
import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from ttp.errors import TtpError, UsageError
from ttp.submit.bundle import Bundle
from ttp.submit.description import Description

# Pods, or a side role's own job, start when there is room for them, which may take a new node and an image.
PATIENT_START = "--rdzv-conf=join_timeout=3600"
_COMMAND_S = 120


@dataclass(frozen=True)
class State:
    word: Literal["pending", "running", "finished", "failed", "cancelled"]
    detail: str = ""
    guessed: bool = False  # The scheduler no longer knows the job.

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
        """The output of `ttp logs`, run where the run directory can be read."""
        raise UsageError(f"{self.job.run_dir} is gone, or is not mounted here. Try on a node of the cluster.")


def task_command(python: str, directory: str, role: str) -> list[str]:
    return [python, "-P", "-m", "ttp", "task", directory, role]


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
