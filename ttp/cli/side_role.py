"""Keeps a side role's command running until it succeeds, or the job ends."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ttp.agent import linux
from ttp.agent.output import Pump
from ttp.cli.berth import Berth
from ttp.cli.terminal import as_json, say
from ttp.core.messages import PREEMPTING, REQUEUE_EXIT_CODE

_POLL_S = 1
_MAX_PAUSE_S = 300


def run_side_role(command: Sequence[str], berth: Berth, logs: Path, grace_s: float) -> int:
    notices, pause_s, name = list[int](), 0.5, f"{berth.role}-{berth.index}"
    for number in PREEMPTING:
        signal.signal(number, lambda received, _: notices.append(received))

    def over() -> bool:
        return bool(notices) or berth.book.result() is not None

    logs.mkdir(exist_ok=True)
    while not over():
        began_s = time.monotonic()
        code = _run_once(command, berth, logs / f"{name}.log", over, grace_s)
        if not code or over():
            break
        pause_s = 1 if time.monotonic() - began_s > _MAX_PAUSE_S else min(2 * pause_s, _MAX_PAUSE_S)
        say(f"the side role {name} {linux.describe_exit(code)}; starting it again in {pause_s:g} s", level="warning")
        resume_s = time.monotonic() + pause_s
        while time.monotonic() < resume_s and not over():
            time.sleep(_POLL_S)
    return REQUEUE_EXIT_CODE if notices else 0


def _run_once(command: Sequence[str], berth: Berth, log: Path, over: Callable[[], bool], grace_s: float) -> int | None:
    reader, writer = os.pipe()
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=writer,
        stderr=writer,
        env={"PYTHONUNBUFFERED": "1", **os.environ},
        start_new_session=True,
        preexec_fn=linux.die_with_parent,
    )
    os.close(writer)
    labels = {"role": berth.role, "index": berth.index} if as_json() else {}
    pump = Pump(reader, log, 1, f"[{berth.role} {berth.index}] ", labels)
    pump.start()
    while not (_ends(process, _POLL_S) or over()):
        pass
    linux.signal_group(process.pid, signal.SIGTERM)
    _ends(process, grace_s)
    linux.signal_group(process.pid)
    pump.join(_POLL_S)
    return process.returncode


def _ends(process: "subprocess.Popen[bytes]", timeout_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout_s)
    return process.returncode is not None
