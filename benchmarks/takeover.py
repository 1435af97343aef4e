"""Times a takeover among three daemons on loopback, from the signal until the new leader has every rank halted."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ttp.engine import Engine
from ttp.storage.journal import Mark
from ttp.storage.run_dir import RunDir

BIN = Path(sys.executable).parent
SCRIPT = """
import time, ttp
processor = ttp.Processor()
processor.register(repair=print, save=print)
processor.start([ttp.ReplicaGroup(range(4), 4)])
while True:
    processor.between_steps()
    processor.begin_update()
    time.sleep(0.005)
    processor.finish_update(processor.step + 1)
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.002)
    return result


def measure(number: signal.Signals) -> float:
    processes = []

    def start(*command: object, **env: str) -> None:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen(list(map(str, command)), env=os.environ | env, **quiet))

    with tempfile.TemporaryDirectory() as directory:
        run_dir = RunDir(Path(directory))
        try:
            start(BIN / "ttp-controller", f"--run-dir={directory}", "--world-size=4")
            first = until(run_dir.live_address)
            for _ in range(2):
                start(BIN / "ttp-controller", f"--run-dir={directory}", f"--backup-of={first}")
            until(lambda: len(Mark.read(run_dir.checkpoints).controllers) == 3)
            for rank in range(4):
                start(sys.executable, "-c", SCRIPT, RANK=str(rank), WORLD_SIZE="4", TTP_RUN_DIR=directory)
            with Engine(directory) as engine:
                until(lambda: time.sleep(0.1) or engine.status().step)
            began = time.monotonic()
            processes[0].send_signal(number)
            leader = until(lambda: (address := run_dir.live_address()) != first and address)
            with Engine(directory, controller=leader) as engine:
                engine.pause()
            return time.monotonic() - began
        finally:
            for process in processes:
                process.kill()
                process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    repeats = parser.parse_args().repeats
    for number in (signal.SIGKILL, signal.SIGSTOP):
        times = [measure(number) for _ in range(repeats)]
        print(f"{number.name}: {statistics.median(times):.3f} s ({min(times):.3f}-{max(times):.3f})", flush=True)


if __name__ == "__main__":
    main()
