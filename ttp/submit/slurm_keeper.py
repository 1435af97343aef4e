"""The batch script: starts the tasks, has lost nodes replaced, and requeues a job that was saved to run again.

An allocation cannot grow, so each replacement is a job of its own, with one node.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ttp.core.messages import PREEMPTING, REQUEUE_EXIT_CODE
from ttp.engine import Engine
from ttp.errors import TtpError
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import JOB, Bundle
from ttp.submit.description import Resources
from ttp.submit.scheduler import Restarts, call
from ttp.submit.slurm import WAITING, Slurm, queued, sbatch
from ttp.submit.vacancies import Vacancies

_POLL_S = 2
_QUEUE_POLL_S = 20  # while nothing changes
_LIVE = ("active", "spare", "joining", "set aside")


class Keeper:
    def __init__(self, bundle: Bundle) -> None:
        self._slurm, self._job = Slurm(bundle), bundle.job
        self._id, self._attempt = os.environ["SLURM_JOB_ID"], int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._book = bundle.book(self._attempt)
        self._restarts, self._vacancies = Restarts(self._job.max_replacements), Vacancies(self._job.workers)
        self._steps: dict[tuple[str, int], subprocess.Popen[bytes]] = {}  # of side roles
        self._next_index = self._live = self._job.workers
        self._recount_s, self._allocation = float("inf"), ""
        self._trained = self._signalled = False

    def run(self) -> int:
        for number in PREEMPTING:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))
        job = self._job
        workers = subprocess.Popen(self._slurm.srun_command(WORKER, job.workers, job.node.cpus, self._attempt, None))
        try:
            self._start_side_roles()
            while not (self._ended(workers, _POLL_S) or self._signalled or self._book.result() is not None):
                self._restart_side_roles()
                self._replace_nodes()
            if self._book.result() is None:
                self._give_notice()
            # srun waits for the tasks of a lost node until Slurm has found that it is down.
            self._ended(workers, job.grace)
        finally:
            self._dismiss()
        return self._conclude()

    def _start_side_roles(self) -> None:
        for name, role in self._job.side_roles.items():
            for index in range(role.count):
                if role.cpus or role.memory or role.gpus:
                    self._submit(name, index, role, "--requeue")
                else:
                    self._start_step(name, index)

    def _start_step(self, role: str, index: int) -> None:
        self._steps[role, index] = subprocess.Popen(self._slurm.srun_command(role, 1, 1, self._attempt, index))

    def _restart_side_roles(self) -> None:
        for (role, index), step in list(self._steps.items()):
            if (code := step.poll()) is not None:
                del self._steps[role, index]
                if code and self._restarts.allow(code if code == REQUEUE_EXIT_CODE else None):
                    self._start_step(role, index)

    def _submit(self, role: str, index: int, resources: Resources, *options: str) -> str:
        command = self._slurm.srun_command(role, 1, resources.cpus, self._attempt, index)
        own = [f"--job-name={self._slurm.extra_name}", f"--comment={role}", "--nodes=1", *options]
        return sbatch(self._slurm.sbatch_command(resources, own, command))

    def _extras(self, role: str | None = None) -> dict[str, bool]:
        """Whether each has started."""
        lines = call(["squeue", "--noheader", *self._slurm.extras, "--format=%i %T %k"]).splitlines()
        rows = (line.split(" ", 2) for line in lines)
        return {job: state not in WAITING for job, state, comment in rows if role in (None, comment)}

    def _replace_nodes(self) -> None:
        try:
            with Engine(self._job.run_dir, timeout=_POLL_S) as engine:
                status = engine.status(ranks=False)
        except (TtpError, TimeoutError):  # It has no leader just now.
            return
        if status.stage in ("starting", "ended"):
            return
        self._trained, live = True, sum(node.state in _LIVE for node in status.nodes)
        if live != self._live or time.monotonic() >= self._recount_s:
            self._live, self._recount_s = (
                live,
                time.monotonic() + _QUEUE_POLL_S if live < self._job.workers else float("inf"),
            )
            try:
                self._fill(live)
            except TtpError as error:
                _say(f"a node could not be asked for, and will be again: {error}")

    def _fill(self, live: int) -> None:
        requests, allocation = self._extras(WORKER), queued(self._id, "%N")
        waiting = [job for job, started in requests.items() if not started]
        count = self._vacancies.count(live, requests, time.monotonic())
        for job in waiting if allocation != self._allocation else ():  # A node that was down may be back.
            call(["scontrol", "update", f"JobId={job}", f"ExcNodeList={allocation}"])
        self._allocation = allocation
        for job in waiting[: max(0, -count)]:
            call(["scancel", "--state=PENDING", job])
        for _ in range(count):
            if self._restarts.allow(None):
                job = self._submit(WORKER, self._next_index, self._job.node, "--no-requeue", f"--exclude={allocation}")
                self._next_index += 1
                _say(f"asked Slurm for a node in place of a lost one, as job {job}")

    def _give_notice(self) -> None:
        """To all tasks that are left. A replacement may hold the job's state, and needs time to save it."""
        for selection in (self._slurm.extras, [self._id]):
            with contextlib.suppress(TtpError):
                call(["scancel", "--signal=TERM", "--state=RUNNING", *selection])

    def _dismiss(self) -> None:
        with contextlib.suppress(TtpError):
            call(["scancel", "--state=PENDING", *self._slurm.extras])
            deadline_s = time.monotonic() + self._job.grace
            while self._extras() and time.monotonic() < deadline_s:
                time.sleep(_POLL_S / 2)
            for step in self._steps.values():
                self._ended(step, deadline_s - time.monotonic())
            call(["scancel", *self._slurm.extras])

    def _conclude(self) -> int:
        if (code := self._book.result()) is not None:
            return code
        wanted = self._book.wants_to_run_again() or (self._trained and self._attempt < self._job.max_replacements)
        if not wanted:
            _say("every task ended with no result. See their output above")
            return 1
        # A job that was cancelled would come back too.
        if queued(self._id, "%T") == "RUNNING":
            _say("requeueing the job, which will resume from its newest checkpoint")
            call(["scontrol", "requeue", self._id])
        return REQUEUE_EXIT_CODE

    @staticmethod
    def _ended(step: "subprocess.Popen[bytes]", timeout_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(max(0, timeout_s))
        return step.returncode is not None


def _say(text: str) -> None:
    print(f"ttp: {text}", file=sys.stderr, flush=True)


def main() -> None:
    try:
        bundle = Bundle.parse(Path(sys.argv[1], JOB).read_text())
        os.environ.update({name: value for name, value in bundle.job.env.items() if name.startswith("TTP_")})
        sys.exit(Keeper(bundle).run())
    except TtpError as error:
        sys.exit(f"ttp: {error}")


if __name__ == "__main__":
    main()
