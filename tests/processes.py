"""Starts real commands and waits on what they do."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from ttp.engine import Engine
from ttp.storage.run_dir import RunDir

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "tests" / "scripts"
BIN = Path(sys.executable).parent
LIMIT_S = int(os.environ.get("TEST_LIMIT_S", 150))
Launcher = subprocess.Popen  # Most tests with torch have `warm.Launcher`.


def wait_until(condition, what):
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


@dataclass
class Result:
    code: int
    output: str
    run_dir: Path

    @property
    def incidents(self):
        path = self.run_dir / "incidents.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.run_dir / "checkpoints").iterdir())


class Command:
    """Everything that it starts inherits a mark, by which leftovers are found."""

    def __init__(self, directory, *arguments, env=None, start=subprocess.Popen):
        self.mark = uuid.uuid4().hex
        self.directory = directory
        self._log = directory / f"output-{self.mark}"
        environment = os.environ | {"TEST_MARK": self.mark, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        environment |= {"PYTHONFAULTHANDLER": "1"} | (env or {})
        with self._log.open("w") as log:
            self.process = start(list(map(str, arguments)), cwd=directory, env=environment, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        processes = psutil.process_iter(["environ"])
        return [process for process in processes if (process.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def wait_for_output(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, repr(text))
        assert self.output.count(text) >= count

    def engine(self):
        wait_until(RunDir(self.directory / "run").live_address, "the controller")
        return Engine(self.directory / "run", timeout=LIMIT_S)

    def finish(self):
        try:
            code = self.process.wait(LIMIT_S)
        except subprocess.TimeoutExpired:
            for process in sorted(self.family(), key=psutil.Process.create_time, reverse=True):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGABRT)  # It prints its stacks.
                    process.wait(0.5)
            raise
        assert not self.family(), "processes were left behind"
        return Result(code, self.output, self.directory / "run")


def start_ttp(directory, *arguments, ranks=4, env=None):
    flags = f"--nproc-per-node={ranks}", "--run-dir=run"
    return Command(directory, BIN / "ttp", "run", *flags, *arguments, env=env, start=Launcher)


def run_ttp(directory, *arguments, ranks=4, env=None):
    with start_ttp(directory, *arguments, ranks=ranks, env=env) as command:
        return command.finish()


def operate(directory, *arguments):
    """Runs an operator's command on the job in `directory`."""
    command = [BIN / "ttp", *map(str, arguments), "--run-dir=run"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=LIMIT_S)


def write(directory, text, name="script.py"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def variants(*cases):
    """Parameters that only `make test-thorough` runs."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.thorough) for case in cases]


def wait_for_detail(engine, text):
    wait_until(lambda: engine.status().detail.startswith(text), text)
