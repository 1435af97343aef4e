"""What this user has submitted, so that an id is enough to find a job again."""

import contextlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from ttp.errors import UsageError
from ttp.submit.bundle import Bundle
from ttp.submit.kubernetes import Kubernetes
from ttp.submit.ray import Ray
from ttp.submit.scheduler import Scheduler, State
from ttp.submit.slurm import Slurm

SCHEDULERS: dict[str, type[Scheduler]] = {"slurm": Slurm, "kubernetes": Kubernetes, "ray": Ray}


def directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "ttp", "submitted")


def keep(kind: str, job_id: str, scheduler: Scheduler) -> None:
    directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory() / f"{job_id}.ending").unlink(missing_ok=True)  # Another Slurm may have had this id.
    job = scheduler.job.model_copy(update={"env": {}, "side_roles": {}, "run_flags": ()})  # They may hold secrets.
    fields = json.loads(replace(scheduler.bundle, job=job).text())
    (directory() / f"{job_id}.json").write_text(json.dumps(fields | {"scheduler": kind}))


def state_of(job_id: str, scheduler: Scheduler) -> State:
    """An ending that was once seen outlasts the scheduler's memory of it."""
    state, path = scheduler.state(job_id), directory() / f"{job_id}.ending"
    with contextlib.suppress(OSError, ValueError, TypeError):
        if state.guessed:
            return State(**json.loads(path.read_text()))
    if state.ended and not state.guessed:
        note_ending(job_id, state)
    return state


def note_ending(job_id: str, state: State) -> None:
    with contextlib.suppress(OSError):
        (directory() / f"{job_id}.ending").write_text(json.dumps(vars(state)))


def find(job_id: str) -> Scheduler:
    path = directory() / f"{job_id}.json"
    if not (re.fullmatch(r"[a-z0-9-]{1,64}", job_id) and path.exists()):
        raise UsageError(
            f"no job {job_id!r} is on record in {directory()}. Give the id that `ttp submit` printed here; "
            "from elsewhere, use the scheduler's own commands and `ttp logs --run-dir`."
        )
    try:
        text = path.read_text()
        return SCHEDULERS[json.loads(text)["scheduler"]](Bundle.parse(text))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {path} ({error}). Use the scheduler's own commands for that job.") from None
