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
from collections.abc import Callable, Collection
from pathlib import Path

from ttp.core.messages import PREEMPTING, REQUEUE_EXIT_CODE
from ttp.engine import Engine
from ttp.errors import TtpError
from ttp.storage import checkpoints
from ttp.storage.run_dir import RunDir
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import JOB, Bundle
from ttp.submit.endings import MAX_IDLE_ATTEMPTS, Restarts, is_going_nowhere
from ttp.submit.scheduler import call, say
from ttp.submit.slurm import Slurm, outside_of_job, queued
from ttp.submit.slurm_extras import Extras

_POLL_S = 2
_QUIET_POLL_S = 60  # of Slurm, while nothing is amiss
_LEADERLESS_S = 10  # longer than a takeover
_OUTAGE_S = 600  # of Slurm's controller
_LIVE = ("active", "spare", "joining", "set aside", "leaving")


class Keeper:
    def __init__(self, bundle: Bundle, attempt: int) -> None:
        self._slurm, self._bundle, self._job, self._attempt = Slurm(bundle), bundle, bundle.job, attempt
        self._id, self._node = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
        self._book, self._restarts = bundle.book(attempt), Restarts(bundle.job.max_replacements)
        self._extras = Extras(self._slurm, self._id, attempt)
        self._roles: dict[tuple[str, int], tuple[subprocess.Popen[bytes], float]] = {}  # each with its start
        self._deputy: subprocess.Popen[bytes] | None = None
        self._appoint_s = 0.0
        self._signalled = False
        for number in PREEMPTING:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def run(self) -> int:
        job = self._job
        self._book.note_first_step(self._saved_step())
        workers = self._start(self._slurm.task_step(WORKER, None, job.node.cpus, self._attempt))
        for name, role in job.side_roles.items():
            for index in range(role.count * role.asks_for_any):
                say(f"the side role {name}-{index} is job {self._extras.submit(name, index, role, '--requeue')}")
        self._start_roles()

        def workers_end_within(seconds: float) -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                workers.wait(seconds)
            return workers.returncode is not None

        return self._keep(workers_end_within)

    def stand_by(self, keeper: str) -> int:
        look_s = time.monotonic() + _QUIET_POLL_S
        while True:
            time.sleep(_POLL_S)
            if self._signalled:
                return 0
            if self._live_nodes() != self._job.workers or time.monotonic() > look_s:
                look_s = time.monotonic() + _QUIET_POLL_S
                with contextlib.suppress(TtpError):  # Nodes also leave a job that is ending.
                    if keeper not in self._nodes() and queued(self._id, "%T") == "RUNNING":
                        break
        say(f"the batch script was lost with {keeper}, and {self._node} takes its place")
        self._start_roles(running=self._steps())

        def workers_end_within(seconds: float) -> bool:
            time.sleep(seconds)
            return WORKER not in self._steps()

        code = self._keep(workers_end_within)
        if code != REQUEUE_EXIT_CODE:
            _insist(lambda: call(["scancel", self._id]))
        return code

    def _keep(self, workers_end_within: Callable[[float], bool]) -> int:
        led_s = time.monotonic()
        while True:
            with contextlib.suppress(TtpError):  # Slurm may be away for a while.
                self._appoint_deputy()
            if workers_end_within(_POLL_S) or self._signalled or self._book.result() is not None:
                break
            self._restart_roles()
            if (live := self._live_nodes()) is not None:
                led_s = time.monotonic()
                self._extras.replace_nodes(live)
            elif time.monotonic() - led_s > _LEADERLESS_S and self._book.wants_to_run_again():
                return self._conclude()  # It is saved, and some task is frozen or lost.
        # Side roles get their time only at the true end, as a requeue may be racing the time limit.
        role = WORKER if self._book.result() is None else None
        if role:
            self._give_notice()
        with contextlib.suppress(TtpError):
            self._extras.cancel("--state=PENDING")
        deadline_s = time.monotonic() + self._job.grace
        while time.monotonic() < deadline_s and not (workers_end_within(_POLL_S / 4) and self._others_ended(role)):
            if role and self._is_out_of_time():
                break
            time.sleep(_POLL_S / 4)
        return self._conclude()

    def _others_ended(self, role: str | None) -> bool:
        try:
            return not self._extras.running(role) and (
                bool(role) or all(s.poll() is not None for s, _ in self._roles.values())
            )
        except TtpError:
            return False

    def _live_nodes(self) -> int | None:
        """By the controller, which knows of a loss minutes before Slurm does. None unless it leads a job under way."""
        try:
            with Engine(self._job.run_dir, timeout=_POLL_S) as engine:
                status = engine.status(ranks=False)
        except (TtpError, TimeoutError):
            return None
        under_way = status.stage != "ended" and self._book.has_begun()
        launched = status.stage != "starting" or any(
            node.state == "lost" and node.node_rank is not None for node in status.nodes
        )
        return sum(node.state in _LIVE for node in status.nodes) if under_way and launched else None

    def _start(self, command: list[str]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(command, env=outside_of_job() | {"SLURM_JOB_ID": self._id})

    def _start_roles(self, running: Collection[str] = ()) -> None:
        """Those that run within this allocation."""
        for name, role in self._job.side_roles.items():
            for index in range(role.count):
                if not role.asks_for_any and f"{name}-{index}" not in running:
                    self._start_role(name, index)

    def _start_role(self, role: str, index: int) -> None:
        step = self._start(self._slurm.task_step(role, index, None, self._attempt))
        self._roles[role, index] = step, time.monotonic()

    def _restart_roles(self) -> None:
        for (role, index), (step, began_s) in list(self._roles.items()):
            if (code := step.poll()) is not None and not self._book.wants_to_run_again():
                del self._roles[role, index]
                verdict = self._restarts.judge(f"the side role {role}-{index}", code, time.monotonic() - began_s)
                if verdict.text:
                    say(verdict.text)
                if verdict.again:
                    self._start_role(role, index)

    def _appoint_deputy(self) -> None:
        if time.monotonic() < self._appoint_s or (self._deputy and self._deputy.poll() is None):
            return
        self._appoint_s = time.monotonic() + _QUIET_POLL_S
        if others := [node for node in self._nodes() if node != self._node]:
            # The last is the least likely to share this one's rack.
            step = self._slurm.step("deputy", 1, None, f"--nodelist={others[-1]}", "--quiet", "--error=none")
            self._deputy = self._start([*step, *self._slurm.keeper_command(), str(self._attempt), self._node])

    def _nodes(self) -> list[str]:
        return call(["scontrol", "show", "hostnames", queued(self._id, "%N")]).split()

    def _steps(self) -> list[str]:
        try:
            return call(["squeue", "--noheader", "--steps", f"--jobs={self._id}", "--format=%j"]).split()
        except TtpError:
            return [WORKER]

    def _is_out_of_time(self) -> bool:
        try:
            return self._signalled and queued(self._id, "%r") == "TimeLimit"
        except TtpError:
            return False

    def _saved_step(self) -> int:
        saved = checkpoints.last_published(RunDir(Path(self._job.run_dir)).checkpoints)
        return int(saved.name.removeprefix("step-")) if saved else 0

    def _give_notice(self) -> None:
        """To all tasks that are left. A replacement may hold the job's state, and needs time to save it."""
        for selection in (self._slurm.extras, [self._id]):
            with contextlib.suppress(TtpError):
                call(["scancel", "--signal=TERM", "--state=RUNNING", *selection])

    def _conclude(self) -> int:
        with contextlib.suppress(TtpError):
            self._extras.cancel()
        if (code := self._book.result()) is not None:
            return code
        if _insist(lambda: queued(self._id, "%T")) != "RUNNING" and not self._is_out_of_time():
            return REQUEUE_EXIT_CODE  # Slurm has requeued it, or it was cancelled and must not come back.
        first_steps = [self._bundle.book(attempt).first_step() for attempt in range(self._attempt + 1)]
        if not (self._book.has_begun() or self._book.wants_to_run_again()):
            say(f"every task ended with no result. See their output in {self._bundle.home}")
        elif is_going_nowhere([step for step in first_steps if step is not None], self._saved_step()):
            say(f"the job is not requeued again, as {MAX_IDLE_ATTEMPTS} attempts have saved no new step")
        else:
            say("requeueing the job, which will resume from its newest checkpoint")
            _insist(lambda: call(["scontrol", "requeue", self._id]))
            return REQUEUE_EXIT_CODE
        self._book.conclude(1)
        return 1


def _insist(command: Callable[[], str]) -> str:
    deadline_s = time.monotonic() + _OUTAGE_S
    while time.monotonic() < deadline_s:
        try:
            return command()
        except TtpError as error:
            if not any(sign in str(error) for sign in ("timed out", "no answer", "Unable to contact", "try again")):
                raise
        time.sleep(_POLL_S)
    return command()


def main() -> None:
    """Its arguments are the bundle's directory and, for a deputy, the attempt and the keeper's node."""
    directory, *deputy = sys.argv[1:]
    if deputy:
        os.dup2(1, 2)  # Its step's errors are dropped, as Slurm takes its end at the job's for one.
    try:
        bundle = Bundle.parse(Path(directory, JOB).read_text())
        os.environ.update({name: value for name, value in bundle.job.env.items() if name.startswith("TTP_")})
        keeper = Keeper(bundle, int(deputy[0] if deputy else os.environ.get("SLURM_RESTART_COUNT", 0)))
        sys.exit(keeper.stand_by(deputy[1]) if deputy else keeper.run())
    except TtpError as error:
        sys.exit(f"ttp: {error}")


if __name__ == "__main__":
    main()
