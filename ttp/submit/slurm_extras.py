"""The one-node jobs that belong to a job on Slurm, whose own allocation cannot grow.

They replace lost nodes, or run side roles that need resources of their own.
"""

import math
import time

from ttp.engine import Engine
from ttp.errors import TtpError
from ttp.storage.task_book import WORKER
from ttp.submit.description import Resources
from ttp.submit.scheduler import Restarts, call, say
from ttp.submit.slurm import WAITING, Slurm, queued, sbatch
from ttp.submit.vacancies import Vacancies

_STATUS_S = 2
_RECOUNT_S = 20  # while nodes are missing
_LIVE = ("active", "spare", "joining", "set aside")


class Extras:
    def __init__(self, slurm: Slurm, job_id: str, attempt: int, restarts: Restarts) -> None:
        self.saw_training = False
        self._slurm, self._job, self._id, self._attempt, self._restarts = slurm, slurm.job, job_id, attempt, restarts
        self._vacancies = Vacancies(self._job.workers)
        self._live, self._last_index = self._job.workers, self._job.workers - 1
        self._recount_s, self._allocation = math.inf, ""

    def submit(self, role: str, index: int, resources: Resources, *options: str) -> str:
        step = self._slurm.task_step(role, index, resources.cpus, self._attempt)
        own = [f"--job-name={self._slurm.extra_name}", f"--comment={role}", "--nodes=1", *options]
        return sbatch(self._slurm.sbatch_command(resources, own, step))

    def cancel(self, *filters: str) -> None:
        call(["scancel", *filters, *self._slurm.extras])

    def ended(self) -> bool:
        return not self._listed()

    def live_nodes(self) -> int | None:
        """By the controller, which knows of a loss minutes before Slurm does. None unless it leads a job under way."""
        try:
            with Engine(self._job.run_dir, timeout=_STATUS_S) as engine:
                status = engine.status(ranks=False)
        except (TtpError, TimeoutError):
            return None
        self.saw_training |= status.stage == "training"
        return None if status.stage in ("starting", "ended") else sum(node.state in _LIVE for node in status.nodes)

    def replace_nodes(self) -> None:
        live = self.live_nodes()
        if live is None or (live == self._live and time.monotonic() < self._recount_s):
            return
        self._live, self._recount_s = live, time.monotonic() + _RECOUNT_S if live < self._job.workers else math.inf
        try:
            self._fill(live)
        except TtpError as error:
            say(f"a node could not be asked for, and will be again: {error}")

    def _fill(self, live: int) -> None:
        requests, allocation = self._listed(WORKER), queued(self._id, "%N")
        waiting = [job for job, started in requests.items() if not started]
        count = self._vacancies.count(live, requests, time.monotonic())
        earlier, self._allocation = self._allocation, allocation
        for job in waiting if allocation != earlier else ():  # A node that was down may come back.
            call(["scontrol", "update", f"JobId={job}", f"ExcNodeList={allocation}"])
        for job in waiting[: max(0, -count)]:
            call(["scancel", "--state=PENDING", job])
        for _ in range(count):
            if self._restarts.left:
                self._last_index = (
                    max(self._last_index, *self._slurm.bundle.book(self._attempt).addresses()[WORKER], 0) + 1
                )
                job = self.submit(WORKER, self._last_index, self._job.node, "--no-requeue", f"--exclude={allocation}")
                self._restarts.left -= 1
                say(f"asked Slurm for a node in place of a lost one, as job {job}")

    def _listed(self, role: str | None = None) -> dict[str, bool]:
        """Whether each has started."""
        lines = call(["squeue", "--noheader", *self._slurm.extras, "--format=%i %T %k"]).splitlines()
        rows = (line.split(" ", 2) for line in lines)
        return {
            job: state not in WAITING
            for job, state, comment in rows
            if role in (None, comment) and state != "COMPLETING"
        }
