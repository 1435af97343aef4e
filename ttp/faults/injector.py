"""Decides at each point whether a fault is due. Files in the run directory remember which have fired."""

import functools
import os
import pwd
import random
import socket
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from ttp.faults.failures import cause
from ttp.faults.spec import Injection, Moment, parse

_from_script: list[Injection] = []


def inject(spec: str) -> None:
    """Asks for faults from inside a script, as `ttp run --inject` does from outside. Call it before `init`."""
    _from_script.extend(parse(spec))


class Injector:
    def __init__(self, rank: int, directory: Path) -> None:
        self.effects: dict[str, Callable[[], object]] = {}
        self.epoch = 0
        from_outside = parse(os.environ.get("TTP_INJECT", ""))
        self.injections = [*from_outside, *_from_script]
        self._rank, self._directory = rank, directory
        self._started = float(os.environ.get("TTP_STARTED") or time.time())
        self._spent: set[int] = set()
        self._announced: set[int] = set()
        for injection in (
            _from_script if "TTP_STARTED" in os.environ else self.injections
        ):  # or the launcher has said it
            _say(f"rank {rank}: FAULT INJECTION IS ON: {injection.text}")

    def reach(self, point: str, step: int) -> None:
        for number, injection in enumerate(self.injections):
            if injection.point in (point, "any") and number not in self._spent:
                self._consider(number, injection, point, step)

    def _consider(self, number: int, injection: Injection, point: str, step: int) -> None:
        name = f"{number}-{zlib.crc32(injection.text.encode(errors='replace')):08x}-rank-{self._rank}"
        draws = functools.cache(lambda: random.Random(f"{injection.seed}-{name}-{point}-{step}"))
        moment = Moment(
            step, self.epoch, time.time() - self._started, self._rank, *_whereabouts(), lambda: draws().random()
        )
        # The same draw would come again when the step is repeated.
        if not injection.trigger(moment) or (injection.by_chance and not self._claim(f"{name}-{point}-{step}")):
            return
        if injection.times is not None and not any(self._claim(f"{name}-{n}") for n in range(injection.times)):
            self._spent.add(number)
            return
        if injection.failure != "slow" or number not in self._announced:
            self._announced.add(number)
            _say(f"rank {self._rank}: injecting {injection.failure} at {point}, step {step}")
        cause(injection, self.effects)

    def _claim(self, name: str) -> bool:
        self._directory.mkdir(exist_ok=True)
        try:
            (self._directory / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


@functools.cache
def _whereabouts() -> tuple[str, str]:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    return socket.gethostname(), user


def _say(text: str) -> None:
    sys.stderr.write(f"ttp: {text}\n")
    sys.stderr.flush()
