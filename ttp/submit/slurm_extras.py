"""The one-node jobs that belong to a job on Slurm, whose own allocation cannot grow.

They replace lost nodes, or run side roles that need resources of their own.
"""

import math
import time
from typing import NamedTuple

from ttp.errors import TtpError
from ttp.storage.task_book import WORKER
from ttp.submit.description import Resources
from ttp.submit.scheduler import call, say
from ttp.submit.slurm import LIVE, WAITING, Slurm, queued, sbatch
from ttp.submit.vacancies import Vacancies

_RECOUNT_S = 20  # while nodes are missing
_SETTLE_S = 1  # Spare nodes leave first when the whole job has notice.


class _Extra(NamedTuple):
    job: str
    state: str
    role: str
    node: str


class Extras:
    def __init__(self, slurm: Slurm, job_id: str, attempt: int) -> None:
        self._slurm, self._job, self._id, self._attempt = slurm, slurm.job, job_id, attempt
        self._vacancies, self._left = Vacancies(self._job.workers), self._job.max_replacements
        self._live, self._last_index = self._job.workers, self._job.workers - 1
        self._recount_s, self._excluded = math.inf, ""
        self._indexes: dict[str, int] = {}  # by replacement's job
        given = (option.partition("=") for option in self._job.sbatch_option)
        self._shunned = {nodes for name, _, nodes in given if name == "--exclude"}

    def submit(self, role: str, index: int, resources: Resources, *options: str) -> str:
        step = self._slurm.task_step(role, index, resources.cpus, self._attempt)
        own = [f"--job-name={self._slurm.extra_name}", f"--comment={role}", "--nodes=1", *options]
        return sbatch(self._slurm.sbatch_command(resources, own, step))

    def cancel(self, *filters: str) -> None:
        call(["scancel", *filters, *self._slurm.extras])

    def running(self, role: str | None = None) -> bool:
        return any(each.state == "RUNNING" and role in (None, each.role) for each in self._listed())

    def replace_nodes(self, live: int) -> None:
        if live != self._live:
            self._live, self._recount_s = live, time.monotonic() + _SETTLE_S
        elif time.monotonic() >= self._recount_s:
            self._recount_s = time.monotonic() + _RECOUNT_S if live < self._job.workers else math.inf
            try:
                self._fill(live)
            except TtpError as error:
                say(f"a node could not be asked for, and will be again: {error}")

    def _fill(self, live: int) -> None:
        listed = [each for each in self._listed() if each.role == WORKER]
        requests = {each.job: each.state in LIVE for each in listed if each.state in (*WAITING, "RUNNING")}
        waiting = [job for job, started in requests.items() if not started]
        taken = self._slurm.bundle.book(self._attempt).addresses()[WORKER]
        entered = [job for job in requests if self._indexes.get(job) in taken]
        count = self._vacancies.count(live, requests, time.monotonic(), entered)
        # A node that was down leaves the allocation, and may come back. One on which ttp has failed may not.
        self._shunned |= {each.node for each in listed if each.state == "FAILED"}
        excluded = ",".join(filter(None, (queued(self._id, "%N"), *sorted(self._shunned))))
        earlier, self._excluded = self._excluded, excluded
        for job in waiting if excluded != earlier else ():
            call(["scontrol", "update", f"JobId={job}", f"ExcNodeList={excluded}"])
        for job in waiting[: max(0, -count)]:
            call(["scancel", "--state=PENDING", job])
        for _ in range(min(count, self._left)):
            self._last_index = max([self._last_index, *taken]) + 1
            job = self.submit(WORKER, self._last_index, self._job.node, "--no-requeue", f"--exclude={excluded}")
            self._indexes[job] = self._last_index
            count, self._left = count - 1, self._left - 1
            say(f"asked Slurm for a node in place of a lost one, as job {job}")
        if count > 0:
            say("a lost node is not replaced, as --max-replacements is spent")
            self._recount_s = math.inf

    def _listed(self) -> list[_Extra]:
        lines = call(["squeue", "--noheader", "--states=all", *self._slurm.extras, "--format=%i|%T|%k|%N"])
        return [_Extra(*line.split("|", 3)) for line in lines.splitlines()]
