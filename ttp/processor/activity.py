"""What the training thread is doing, for heartbeats: its phase, its waits, and the time that its own work takes."""

import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from ttp.core.messages import Heartbeat, Received, Wait
from ttp.processor.faults import MAX_TRACEBACK

_DEBUGGERS = ("bdb.py", "pydevd.py")  # pdb and those built on it; debugpy and PyCharm
_PAUSES = (
    "dispatch_line",
    "dispatch_call",
    "dispatch_return",
    "dispatch_exception",
    "dispatch_opcode",
    "do_wait_suspend",
)
_DEBUGGER_EXCUSE_S = 10.0  # renewed by each heartbeat

Label = tuple[str, str, int, float, tuple[int, ...]]  # call, group, number, limit and peers, as in `Wait`


class Activity:
    def __init__(self) -> None:
        self.phase = "set-up"
        self.excused_until_s = 0.0
        self.receiving: Callable[[], int] | None = None  # in a repair: counts the bytes that have come
        self.received: Received | None = None
        self._thread = threading.get_ident()
        self._serials, self._calls = itertools.count(1), 0
        self._open: dict[int, tuple[Label, float]] = {}
        self._failed: dict[int, tuple[Label, float]] = {}
        self._step_began_s = self._last_call_s = time.monotonic()
        self._blocked_s = self._work_s = 0.0
        self._work_steps = 0

    def begin_wait(self, call: Label) -> int:
        serial, self._last_call_s = next(self._serials), time.monotonic()
        self._calls = serial
        self._open[serial] = (call, self._last_call_s)
        return serial

    def end_wait(self, serial: int, *, failed: bool = False) -> None:
        """May be called from any thread."""
        entry = self._open.pop(serial, None)
        if entry and failed:
            self._failed[serial] = entry
        if not self._open:  # Until its last call the thread was at work, whatever was under way.
            self._blocked_s += time.monotonic() - self._last_call_s

    def end_step(self) -> None:
        now_s = time.monotonic()
        self._work_s += max(0.0, now_s - self._step_began_s - self._blocked_s)
        self._work_steps += 1
        self._step_began_s, self._blocked_s = now_s, 0.0

    def resume(self) -> None:
        self._thread, self._failed = threading.get_ident(), {}
        self._step_began_s, self._blocked_s = time.monotonic(), 0.0

    def stuck_in(self) -> Wait | None:
        """The first wait that a fault has cut short."""
        return _first(self._failed | self._open)

    def waited_s(self) -> float:
        return wait.seconds if (wait := _first(self._open.copy())) else 0

    def heartbeat(self, step: int, probe: int = 0) -> Heartbeat:
        frame = sys._current_frames().get(self._thread)
        excused_s = max(self.excused_until_s - time.monotonic(), _DEBUGGER_EXCUSE_S * _in_debugger(frame))
        beat = Heartbeat(step, _first(self._open.copy()), excused_s, self._work_s, self._work_steps, self._calls)
        if count := self.receiving:
            beat = replace(beat, received=count())
        return replace(beat, probe=probe, phase=self.phase, stack=_stack(frame)) if probe else beat


def _first(waits: dict[int, tuple[Label, float]]) -> Wait | None:
    if not waits:
        return None
    serial = min(waits)
    (call, group, number, limit_s, peers), began_s = waits[serial]
    return Wait(call, group, number, serial, time.monotonic() - began_s, limit_s, peers)


def _in_debugger(frame: FrameType | None) -> bool:
    codes = (each.f_code for each, _ in traceback.walk_stack(frame)) if frame else ()
    return any(
        (code.co_name in _PAUSES and code.co_filename.endswith(_DEBUGGERS)) or code.co_name == "post_mortem"
        for code in codes
    )


def _stack(frame: FrameType | None) -> str:
    launching = os.path.join("ttp", "agent", ""), "<frozen runpy>"
    frames = traceback.extract_stack(frame) if frame else []
    own = itertools.dropwhile(lambda each: any(part in each.filename for part in launching), frames)
    return "".join(traceback.format_list(list(own)))[-MAX_TRACEBACK:]
