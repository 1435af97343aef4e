"""Runs a side role's command until it ends, or the job does."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ttp.agent import linux
from ttp.agent.output import Pump
from ttp.cli.berth import Berth
from ttp.cli.terminal import as_json, say
from ttp.core.messages import PREEMPTING, REQUEUE_EXIT_CODE

_POLL_S = 1


def run_side_role(command: Sequence[str], berth: Berth, logs: Path, grace_s: float) -> int:
    name, notices = f"{berth.role}-{berth.index}", list[int]()
    for number in PREEMPTING:
        signal.signal(number, lambda received, _: notices.append(received))
    logs.mkdir(exist_ok=True)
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
    pump = Pump(reader, logs / f"{name}.log", 1, f"[{berth.role} {berth.index}] ", labels)
    pump.start()
    while not (notices or _ends(process, _POLL_S) or berth.book.result() is not None):
        pass
    code = process.returncode
    linux.signal_group(process.pid, signal.SIGTERM)
    _ends(process, grace_s)
    linux.signal_group(process.pid)
    pump.join(_POLL_S)
    if code and not notices:
        say(f"the side role {name} {linux.describe_exit(code)}")
    return REQUEUE_EXIT_CODE if notices else int(bool(code))


def _ends(process: "subprocess.Popen[bytes]", timeout_s: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout_s)
    return process.returncode is not None
