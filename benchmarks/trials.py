"""Runs one system through one trial, and reads the times from what its ranks noted."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from models import MODELS

HERE = Path(__file__).resolve().parent
NO_SPARE, LAST_SAVE = "no-spare", "last-save"
BATCH = "SCHED_BATCH"  # before a command: the policy that ttp gives to gloo's threads
_STALL_S = 25
_WAKE = 10  # steps after a fault, in which it may still slow the job


@dataclass(frozen=True)
class Trial:
    start_s: float  # until all ranks have committed their first step
    step_s: float
    recoveries_s: list[float]
    lost_s: float  # for each fault, if there are several
    weights: set[str]
    batches_lost: int


def run_trial(command: str, model: str, ranks: int, fault: str, victim: int) -> Trial | None:
    """None if the job did not finish."""
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+") as log:
        trial = {"DIR": directory, "MODEL": model, "RANKS": ranks, "FAULT": fault, "VICTIM": victim}
        environment = os.environ | {f"BENCH_{name}": str(value) for name, value in trial.items()}
        environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TTP_RUN_DIR": f"{directory}/run"}
        environment |= {"TTP_HANG_TIMEOUT": str(MODELS[model].hang_timeout_s)} if fault == "hang" else {}
        arguments, began_s = command.format(ranks=ranks).split(), time.monotonic()
        python = ["chrt", "--batch", "0", sys.executable] if arguments[0] == BATCH else [sys.executable]
        arguments = [word for word in arguments if word != BATCH]
        process = psutil.Popen([*python, *arguments], cwd=HERE, env=environment, stdout=log, stderr=log)
        path = Path(directory, "events")
        _wait_while_moving(process, path, _STALL_S + 4 * MODELS[model].peer_timeout_s)
        events = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
        if fault == LAST_SAVE and (saved := list(Path(directory).glob("run/checkpoints/step-*"))):
            saved_s = saved[0].stat().st_ctime - time.time() + time.monotonic()  # when it got its name
            fault_s = next(float(at_s) for at_s, event, *_ in events if event == "fault")
            return replace(_measure(events, ranks, began_s), recoveries_s=[saved_s - fault_s])
        if len({rank for _, event, rank, _ in events if event == "weights"}) >= ranks - (fault == NO_SPARE):
            return _measure(events, ranks, began_s)
        log.seek(0)
        print(log.read()[-2000:], file=sys.stderr)
        return None


def _wait_while_moving(process: psutil.Popen, events: Path, limit_s: float) -> None:
    """Ends a job that has noted nothing for so long."""
    moved_s = time.time()
    while psutil.wait_procs([process], 2)[1]:
        moved_s = events.stat().st_mtime if events.exists() else moved_s
        if time.time() - moved_s > limit_s:
            for started in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    started.kill()


def _measure(events: list[list[str]], ranks: int, began_s: float) -> Trial:
    commits = sorted((float(at_s), rank, int(step)) for at_s, event, rank, step in events if event == "commit")
    faults = [(float(at_s), int(step)) for at_s, event, _, step in events if event == "fault"]

    def all_commit(since_s: float, first_step: int) -> float:
        reached = {rank: at_s for at_s, rank, step in reversed(commits) if at_s > since_s and step >= first_step}
        return max(reached.values(), default=since_s)

    first_s, first_step = faults[0] if faults else (float("inf"), 0)
    before = [at_s for at_s, rank, _ in commits if rank == "0" and at_s < first_s][2:]
    step_s = (before[-1] - before[0]) / (len(before) - 1)
    delays = [
        all_commit(at_s, step + _WAKE) - all_commit(0, step - 1) - (_WAKE + 1) * step_s
        for at_s, step in (faults if len(faults) > 1 else ())
    ]
    batches = {(rank, step) for _, rank, step in commits if step >= first_step}
    batches |= {(rank, int(step)) for _, event, rank, step in events if event == "carried"}
    return Trial(
        start_s=all_commit(0, 0) - began_s,
        step_s=step_s,
        recoveries_s=[all_commit(at_s, step) - at_s for at_s, step in faults],
        lost_s=statistics.fmean(delays or [0]),
        weights=set({rank: value for _, event, rank, value in events if event == "weights"}.values()),
        batches_lost=ranks * len({step for _, step in batches}) - len(batches),
    )
