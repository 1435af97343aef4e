"""The batch script: starts the tasks, has lost nodes replaced, and requeues a job that was saved to run again.

With --no-kill, Slurm keeps an allocation whose batch script was lost, and nothing would ever end it. So the keeper has
a deputy on another node, which then takes its place.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ttp.core.messages import PREEMPTING, REQUEUE_EXIT_CODE
from ttp.errors import TtpError
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import JOB, Bundle
from ttp.submit.scheduler import Restarts, call, say
from ttp.submit.slurm import Slurm, outside_of_job, queued
from ttp.submit.slurm_extras import Extras

_POLL_S = 1
_SLURM_POLL_S = 3  # and only while something is amiss


class Keeper:
    def __init__(self, bundle: Bundle, attempt: int) -> None:
        self._slurm, self._job, self._attempt = Slurm(bundle), bundle.job, attempt
        self._id, self._node = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
        self._book, self._restarts = bundle.book(attempt), Restarts(bundle.job.max_replacements)
        self._extras = Extras(self._slurm, self._id, attempt, self._restarts)
        self._roles: dict[tuple[str, int], subprocess.Popen[bytes]] = {}
        self._deputy: subprocess.Popen[bytes] | None = None
        self._appoint_s = 0.0
        self._signalled = False
        for number in PREEMPTING:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def run(self) -> int:
        job = self._job
        workers = self._start(self._slurm.task_step(WORKER, None, job.node.cpus, self._attempt))
        for name, role in job.side_roles.items():
            for index in range(role.count):
                self._extras.submit(name, index, role) if role.asks_for_any else self._start_role(name, index)
        return self._keep(lambda: workers.poll() is not None, _POLL_S)

    def stand_by(self, keeper: str) -> int:
        while not self._signalled:
            time.sleep(_SLURM_POLL_S)
            with contextlib.suppress(TtpError):
                if self._extras.live_nodes() != self._job.workers and keeper not in self._nodes():
                    break
        else:
            return 0
        say(f"the batch script was lost with {keeper}, and {self._node} takes its place")
        steps = self._steps()
        for name, role in self._job.side_roles.items():
            for index in range(role.count * (not role.asks_for_any)):
                if f"{name}-{index}" not in steps:
                    self._start_role(name, index)
        code = self._keep(lambda: WORKER not in self._steps(), _SLURM_POLL_S)
        if code != REQUEUE_EXIT_CODE:
            call(["scancel", self._id])
        return code

    def _keep(self, workers_ended: Callable[[], bool], poll_s: float) -> int:
        while not (self._signalled or self._book.result() is not None or workers_ended()):
            with contextlib.suppress(TtpError):  # Slurm may be away for a while.
                self._appoint_deputy()
            self._restart_roles()
            self._extras.replace_nodes()
            time.sleep(poll_s)
        if self._book.result() is None:
            self._give_notice()
        # A step waits for its tasks on a lost node until Slurm has found that it is down.
        deadline_s = time.monotonic() + self._job.grace
        with contextlib.suppress(TtpError):
            self._extras.cancel("--state=PENDING")
            while time.monotonic() < deadline_s and not (
                workers_ended()
                and all(step.poll() is not None for step in self._roles.values())
                and self._extras.ended()
            ):
                time.sleep(poll_s / 2)
            self._extras.cancel()
        return self._conclude()

    def _start(self, command: list[str]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, env=outside_of_job() | {"SLURM_JOB_ID": self._id})

    def _start_role(self, role: str, index: int) -> None:
        self._roles[role, index] = self._start(self._slurm.task_step(role, index, None, self._attempt))

    def _restart_roles(self) -> None:
        for (role, index), step in list(self._roles.items()):
            if (code := step.poll()) is not None:
                del self._roles[role, index]
                if code and self._restarts.allow(code if code == REQUEUE_EXIT_CODE else None):
                    self._start_role(role, index)

    def _appoint_deputy(self) -> None:
        if time.monotonic() < self._appoint_s or (self._deputy and self._deputy.poll() is None):
            return
        self._appoint_s = time.monotonic() + 10 * _SLURM_POLL_S
        if others := [node for node in self._nodes() if node != self._node]:
            # The last is the least likely to share this one's rack.
            step = self._slurm.step("deputy", 1, None, f"--nodelist={others[-1]}", "--quiet")
            self._deputy = self._start([*step, *self._slurm.keeper_command(), str(self._attempt), self._node])

    def _nodes(self) -> list[str]:
        return call(["scontrol", "show", "hostnames", queued(self._id, "%N")]).split()

    def _steps(self) -> list[str]:
        try:
            return call(["squeue", "--noheader", "--steps", f"--jobs={self._id}", "--format=%j"]).split()
        except TtpError:
            return [WORKER]

    def _give_notice(self) -> None:
        """To all tasks that are left. A replacement may hold the job's state, and needs time to save it."""
        for selection in (self._slurm.extras, [self._id]):
            with contextlib.suppress(TtpError):
                call(["scancel", "--signal=TERM", "--state=RUNNING", *selection])

    def _conclude(self) -> int:
        if (code := self._book.result()) is not None:
            return code
        lost = self._extras.saw_training and self._attempt < self._job.max_replacements
        if not (lost or self._book.wants_to_run_again()):
            say(f"every task ended with no result. See their output in {self._slurm.bundle.home}")
            self._book.conclude(1)
            return 1
        if queued(self._id, "%T") == "RUNNING":  # A job that was cancelled would come back too.
            say("requeueing the job, which will resume from its newest checkpoint")
            call(["scontrol", "requeue", self._id])
        return REQUEUE_EXIT_CODE


def main() -> None:
    """Its arguments are the bundle's directory and, for a deputy, the attempt and the keeper's node."""
    directory, *deputy = sys.argv[1:]
    try:
        bundle = Bundle.parse(Path(directory, JOB).read_text())
        os.environ.update({name: value for name, value in bundle.job.env.items() if name.startswith("TTP_")})
        keeper = Keeper(bundle, int(deputy[0] if deputy else os.environ.get("SLURM_RESTART_COUNT", 0)))
        sys.exit(keeper.stand_by(deputy[1]) if deputy else keeper.run())
    except TtpError as error:
        sys.exit(f"ttp: {error}")


if __name__ == "__main__":
    main()
