"""Slurm, through its commands. The batch script is `slurm_keeper`."""

import math
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ttp.errors import TtpError, UsageError
from ttp.submit.description import Description, Resources
from ttp.submit.scheduler import PATIENT_START, Scheduler, State, call, task_command

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
LIVE = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "STAGE_OUT")
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_OWN_OPTIONS = ("--array", "--job-name", "--nodes", "--ntasks", "--ntasks-per-node", "--output", "--signal", "--wrap")
_MAX_GRACE_S = 65_535
_SIGNAL_SLACK_S = 60  # by which Slurm may be early


class Slurm(Scheduler):
    shares_files = True

    @classmethod
    def complete(cls, job: Description) -> Description:
        if job.grace > _MAX_GRACE_S or (job.time and job.time <= job.grace + 2 * _SIGNAL_SLACK_S):
            raise UsageError(
                f"the job would be saved and requeued before it had trained. Give a --time over "
                f"{2 * _SIGNAL_SLACK_S} s longer than --grace, which is {job.grace:g} s."
            )
        if own := {option.partition("=")[0] for option in job.sbatch_option}.intersection(_OWN_OPTIONS):
            raise UsageError(f"ttp sets sbatch's {min(own)} itself. Leave it out, and use the flags of ttp submit.")
        if "\\" in job.run_dir:
            raise UsageError("Slurm cannot write its output to a path with a backslash. Give another --run-dir.")
        if job.python and not job.image and not shutil.which(job.python):
            raise UsageError(f"there is no interpreter {job.python}. Correct --python.")
        python = (
            (job.python or "python3")
            if job.image
            else os.path.abspath(shutil.which(job.python or "") or sys.executable)
        )
        paths = {"run_dir": os.path.abspath(job.run_dir), "workdir": os.path.abspath(job.workdir or ".")}
        patience = [PATIENT_START] * any(role.asks_for_any for role in job.side_roles.values())
        return job.model_copy(update=paths | {"python": python, "run_flags": (*patience, *job.run_flags)})

    def show(self) -> str:
        return self.bundle.as_comment() + " \\\n  ".join(map(shlex.quote, self._submission())) + "\n"

    def submit(self) -> str:
        fresh = not os.path.exists(self.job.run_dir)
        try:
            self.bundle.home.mkdir(mode=0o700, parents=True)
            self.bundle.write(self.bundle.home)
        except OSError as error:
            raise UsageError(f"cannot write {error.filename}: {error.strerror}. Give a writable --run-dir.") from None
        try:
            return sbatch(self._submission())
        except TtpError:
            shutil.rmtree(self.job.run_dir if fresh else self.bundle.home, ignore_errors=True)
            raise

    def state(self, job_id: str) -> State:
        word, reason = queued(job_id, "%T %r").partition(" ")[::2]
        if word in WAITING:
            return State("pending", reason * (reason != "None"))
        if word in LIVE:
            return State("running", word.lower() * (word != "RUNNING"))
        # Slurm forgets a job after some minutes, and a deputy can end one only by cancelling it.
        attempt = max((int(path.name.removeprefix("tasks-")) for path in self.bundle.home.glob("tasks-*")), default=0)
        if (code := self.bundle.book(attempt).result()) is not None:
            return State("failed" if code else "finished")
        if not word:
            return State("failed", "Slurm has forgotten it, and it left no result", guessed=True)
        return State("cancelled") if word == "CANCELLED" else State("failed", word.lower() * (word != "FAILED"))

    def cancel(self, job_id: str) -> None:
        call(["scancel", "--quiet", job_id])
        call(["scancel", *self.extras])

    def output(self, job_id: str) -> Iterator[str]:
        positions: dict[Path, int] = {}
        while True:
            news = b""
            for path in sorted(self.bundle.home.glob("slurm-*.out")):
                if path.stat().st_size == positions.get(path, 0):
                    continue
                with path.open("rb") as file:
                    file.seek(positions.get(path, 0))
                    news += (lines := b"".join(file.read().rpartition(b"\n")[:2]))
                positions[path] = positions.get(path, 0) + len(lines)
            yield news.decode(errors="backslashreplace")

    @property
    def extra_name(self) -> str:
        return f"{self.bundle.name}-extra"

    @property
    def extras(self) -> list[str]:
        """Selects the one-node jobs that belong to this one."""
        return [f"--name={self.extra_name}", f"--user={os.getuid()}"]

    def sbatch_command(self, resources: Resources, options: Sequence[str], command: Sequence[str]) -> list[str]:
        job = self.job
        settings = {
            "cpus-per-task": resources.cpus,
            "mem": resources.memory,
            "gpus-per-node": resources.gpus,
            "partition": job.queue,
            "time": job.time and math.ceil(job.time / 60),
            "signal": f"USR1@{math.ceil(job.grace)}",
            "chdir": job.workdir,
            "output": self._output("%j"),
        }
        return [
            *("sbatch", "--parsable", "--ntasks-per-node=1", "--open-mode=append"),
            *(f"--{name}={value}" for name, value in settings.items() if value),
            *(*job.sbatch_option, *options, f"--wrap=exec {shlex.join(command)}"),
        ]

    def step(self, name: str, nodes: int, cpus: int | None, *options: str) -> list[str]:
        """Each node writes its own output, as srun may be lost."""
        return [
            *("srun", f"--job-name={name}", f"--nodes={nodes}", f"--ntasks={nodes}", f"--cpus-per-task={cpus or 1}"),
            *("--overlap", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL", "--input=none"),
            *(f"--output={self._output('%j.%s-%N')}", "--open-mode=append", *options),
        ]

    def task_step(self, role: str, index: int | None, cpus: int | None, attempt: int) -> list[str]:
        """With no index, for all workers."""
        job = self.job
        mounts = ",".join(f"{path}:{path}" for path in dict.fromkeys((job.run_dir, job.workdir)))
        container = [f"--container-image={job.image}", f"--container-mounts={mounts}"] if job.image else []
        task = [*task_command(job.python or "", str(self.bundle.home), role), f"--attempt={attempt}"]
        if index is None:
            return [*self.step(role, job.workers, cpus, *container), *task]
        return [*self.step(f"{role}-{index}", 1, cpus, *container), *task, f"--index={index}"]

    def keeper_command(self) -> list[str]:
        python = sys.executable if self.job.image else self.job.python or ""
        return [python, "-P", "-m", "ttp.submit.slurm_keeper", str(self.bundle.home)]

    def _output(self, pattern: str) -> str:
        return f"{str(self.bundle.home).replace('%', '%%')}/slurm-{pattern}.out"

    def _submission(self) -> list[str]:
        options = [f"--job-name={self.job.name}", f"--nodes={self.job.workers}", "--no-kill", "--requeue"]
        return self.sbatch_command(self.job.node, options, self.keeper_command())


def outside_of_job() -> dict[str, str]:
    """The environment, without the variables of this job or step, which would pass for requests."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM_") or name in _SETTINGS}


def sbatch(command: Sequence[str]) -> str:
    return call(command, environment=outside_of_job()).split()[-1].partition(";")[0]


def queued(job_id: str, form: str) -> str:
    """Empty if Slurm does not know the job."""
    try:
        return call(["squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--format={form}"]).strip()
    except TtpError as error:
        if "Invalid job id" in str(error):
            return ""
        raise
