"""Drives a real ttp-controller, on one core and over mutual TLS, with stand-in ranks on another.

python benchmarks/scale.py --hold 300 4096 16384x8
"""

import argparse
import asyncio
import contextlib
import gc
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path

import psutil
import uvloop
from stand_ins import Connection, Crowd, Node, Rank

from ttp.storage.run_dir import RunDir
from ttp.wire.addresses import free_port
from ttp.wire.credentials import Credentials

BIN = Path(sys.executable).parent
SERVER_CORE = int(os.environ.setdefault("BENCH_SERVER_CORE", str(min(os.sched_getaffinity(0)))))
LIMIT_S = 120


@contextlib.contextmanager
def server(*command: object):
    pinned = ["taskset", "-c", str(SERVER_CORE), *map(str, command)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(pinned, stdout=log, stderr=log) as process:
        try:
            yield psutil.Process(process.pid)
        except Exception:
            log.seek(0)
            print(log.read()[-2000:])
            raise
        finally:
            process.kill()


async def until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + LIMIT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        await asyncio.sleep(0.05)


async def look_on(run_dir: RunDir, seconds: float) -> dict:
    """As an open status page and Prometheus do."""
    addresses, end = json.loads(run_dir.holder.read_text()), time.monotonic() + seconds
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(url: str) -> float:
        began = time.monotonic()
        opener.open(url).read()
        return time.monotonic() - began

    async def keep_fetching(url: str, every_s: float) -> float:
        times = []
        while not times or time.monotonic() < end:
            times.append(await asyncio.to_thread(fetch, url))
            await asyncio.sleep(min(every_s, end - time.monotonic()))
        return statistics.median(times)

    looks = (
        keep_fetching(f"http://{addresses['page']}/", 2),
        keep_fetching(f"http://{addresses['metrics']}/metrics", 15),
    )
    return dict(zip(("page_s", "scrape_s"), await asyncio.gather(*looks), strict=True))


async def drive(run_dir: RunDir, controller: psutil.Process, size: int, each: int, hold_s: float, repeats: int) -> dict:
    await until(run_dir.live_address, "the controller")
    gc.disable()
    began = time.monotonic()
    crowd = Crowd(run_dir.live_address(), Credentials(run_dir.credentials), size)
    for number in range(size // each):
        connection = Connection(crowd, relay=each > 1)
        Node(connection, number, each) if each > 1 else Rank(connection, number)
        if number % 25 == 24:  # The stand-ins' one core has all their handshakes to do.
            await until(lambda number=number: crowd.welcomed > number - 100, "the connections")
    await until(lambda: crowd.resumed[0] == size, "the start")
    result = {"start_s": time.monotonic() - began}
    await asyncio.sleep(2)
    own = psutil.Process()
    controller.cpu_percent(), own.cpu_percent()
    result |= await look_on(run_dir, hold_s)
    result["core"], result["stand_ins_core"] = controller.cpu_percent(), own.cpu_percent()
    result["false_faults"] = len(run_dir.read_incidents()[0]) + crowd.stopped + crowd.broken
    recoveries = []
    for number in range(0 if result["false_faults"] else repeats):
        began, used_s = time.time(), sum(controller.cpu_times()[:2])
        crowd.ranks[size // 2 + number].die()
        await until(lambda number=number: len(run_dir.read_incidents()[0]) > number, "the recovery")
        report = run_dir.read_incidents()[0][-1]
        assert (report.strategy, len(report.ranks)) == ("replace", 1), report
        recoveries.append((report.time - began, report.phases_s["stop"], sum(controller.cpu_times()[:2]) - used_s))
        await asyncio.sleep(2)
    if recoveries:
        result["recovery_s"], result["round_s"], result["recovery_cpu_s"] = map(
            statistics.median, zip(*recoveries, strict=True)
        )
        result["worst_s"] = max(recoveries)[0]
    status = Path(f"/proc/{controller.pid}/status").read_text()
    return result | {"peak_mb": int(status.partition("VmHWM:")[2].split()[0]) / 1000}


def measure_ttp(size: int, each: int, hold_s: float, repeats: int) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        flags = f"--run-dir={directory}", f"--world-size={size}", "--checkpoint-every=0"
        with server(BIN / "ttp-controller", *flags) as controller:
            run = drive(RunDir(Path(directory)), controller, size, each, hold_s, repeats)
            return uvloop.new_event_loop().run_until_complete(run)


def measure_torchft(size: int, repeats: int) -> float:
    """From the moment that all clients ask for a quorum, until the last has it."""
    from torchft._torchft import LighthouseClient

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It logs every connection.
    address = f"127.0.0.1:{free_port('127.0.0.1')}"
    tuning = [f"--min_replicas={size}", "--join_timeout_ms=100", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=60000"]
    with server(BIN / "torchft_lighthouse", f"--bind={address}", *tuning), ThreadPoolExecutor(size) as threads:
        clients = [LighthouseClient(f"http://{address}", timedelta(seconds=60)) for _ in range(size)]
        starts = []
        together = threading.Barrier(size, lambda: starts.append(time.monotonic()))

        def ask(number: int) -> float:
            together.wait()
            clients[number].quorum(f"replica-{number}", timedelta(seconds=LIMIT_S), step=len(starts))
            return time.monotonic()

        rounds = [max(threads.map(ask, range(size))) - starts[-1] for _ in range(repeats + 1)]
    return statistics.median(rounds[1:])


def apart(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = pool.submit(function, *arguments).result()
        for worker in psutil.Process().children():  # Closing thousands of channels would take minutes.
            if "spawn_main" in " ".join(worker.cmdline()):
                worker.kill()
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["1000", "4096", "16384x8"], metavar="RANKS[xPER_NODE]")
    parser.add_argument("--hold", type=float, default=300, help="seconds")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {SERVER_CORE})
    for text in args.sizes:
        size, _, each = text.partition("x")
        result = apart(measure_ttp, int(size), int(each or 1), args.hold, args.repeats)
        if text == "1000" and importlib.util.find_spec("torchft"):
            result["torchft_round_s"] = apart(measure_torchft, int(size), args.repeats)
        print(f"{text}: " + ", ".join(f"{name} {value:.4g}" for name, value in result.items()), flush=True)


if __name__ == "__main__":
    main()
