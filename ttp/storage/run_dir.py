"""Where a run keeps its files, and who holds it."""

import contextlib
import dataclasses
import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ttp.core.incident import IncidentReport
from ttp.errors import UsageError

INCIDENT_FORMAT = 1


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def credentials(self) -> Path:
        return self.path / "credentials"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def incidents(self) -> Path:
        return self.path / "incidents.jsonl"

    @property
    def injected(self) -> Path:
        return self.path / "injected"

    @property
    def holder(self) -> Path:
        return self.path / "controller.json"

    def create(self) -> None:
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot use {self.path} as the run directory: {error.strerror}. Give a writable --run-dir."
            ) from None

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps other controllers out. The kernel lets go when the process ends, however it ends."""
        self.create()
        with (self.path / "controller.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"the job in {self.path} is held by {self._describe_holder()}. "
                    "Stop that controller, or give another --run-dir."
                ) from None
            self.announce()
            try:
                yield
            finally:
                self.holder.unlink(missing_ok=True)

    def announce(self, **addresses: str) -> None:
        staging = self.holder.with_suffix(".new")
        staging.write_text(json.dumps({"pid": os.getpid(), "host": socket.gethostname(), **addresses}))
        staging.replace(self.holder)

    def controller_address(self) -> str:
        try:
            return str(json.loads(self.holder.read_text())["address"])
        except (OSError, KeyError):
            raise UsageError(
                f"no controller serves {self.path}. Start ttp-controller with this --run-dir, or set TTP_CONTROLLER."
            ) from None

    def log_incident(self, report: IncidentReport) -> None:
        record = {"format": INCIDENT_FORMAT, "time": time.time(), **dataclasses.asdict(report)}
        with self.incidents.open("a") as log:
            log.write(json.dumps(record) + "\n")

    def _describe_holder(self) -> str:
        try:
            holder = json.loads(self.holder.read_text())
        except FileNotFoundError:
            return "a controller that is starting or stopping"
        return f"process {holder['pid']} on {holder['host']} ({holder.get('address', 'not listening yet')})"
