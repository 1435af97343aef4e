"""Measures the share of training time that snapshots take under FSDP2, at the default interval and at every step.

It starts itself under `ttp run` with two ranks, so that each has a core.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from models import MODELS
from torch.distributed.fsdp import fully_shard

import ttp.torch
from ttp.torch.snapshots import Snapshots


def train(every: int | None, seconds: float) -> None:
    import workload

    job = ttp.torch.init(snapshot_every=every)
    net, _ = workload.build()
    optimizer = torch.optim.AdamW(fully_shard(net).parameters())
    job.protect(model=net, optimizer=optimizer)
    take, stalls = Snapshots.take, []

    def timed(*arguments: object) -> None:
        torch.distributed.barrier()  # or the time would include waiting for a slower rank's last step
        start = time.perf_counter()
        take(*arguments)
        stalls.append(time.perf_counter() - start)

    Snapshots.take, began, over = timed, None, torch.zeros(1)
    for step in job.steps(10**9):
        began = began or time.perf_counter() - stalls[0]
        if over:
            break
        with step:
            workload.forward_and_backward(net, step.index, job.rank)
            torch.distributed.all_reduce(over.fill_(time.perf_counter() - began > seconds))
            optimizer.step()
            optimizer.zero_grad()
    size = 3 * sum(parameter.to_local().nbytes for parameter in net.parameters())
    figures = {"stalls": stalls, "seconds": time.perf_counter() - began, "steps": job.step, "bytes": size}
    (workload.DIRECTORY / f"rank-{job.rank}.json").write_text(json.dumps(figures))


def measure(model: str, every: int | None, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as directory:
        trial = {"BENCH_DIR": directory, "BENCH_MODEL": model, "BENCH_FAULT": "none", "BENCH_VICTIM": "0"}
        flags = ["--nproc-per-node=2", f"--run-dir={directory}/run", "--checkpoint-every=0"]
        arguments = ["--rank", f"--seconds={seconds}", *([f"--every={every}"] if every else [])]
        command = [sys.executable, "-m", "ttp", "run", *flags, __file__, *arguments]
        subprocess.run(command, env=os.environ | trial | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
        ranks = [json.loads(Path(directory, f"rank-{rank}.json").read_text()) for rank in range(2)]
    stalls, first = list(map(max, ranks[0]["stalls"], ranks[1]["stalls"])), ranks[0]
    step_ms = (first["seconds"] - sum(stalls)) / first["steps"] * 1000
    cells = [f"{first['bytes'] / 1e6:.0f}", f"{step_ms:.0f}", every or "default", f"{first['steps'] / len(stalls):.1f}"]
    cells += [f"{statistics.median(stalls) * 1000:.1f}", f"{sum(stalls) / first['seconds']:.1%}"]
    return f"| {model} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small", "deep", "large"])
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--every", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        train(args.every, args.seconds)
        return
    runs = ((None, args.seconds), (1, args.seconds / 4))
    rows = [measure(model, every, seconds) for model in args.models for every, seconds in runs]
    print("| Model | MB a rank | Step ms | Interval | Steps a snapshot | Stall ms | Share of time |", *rows, sep="\n")


if __name__ == "__main__":
    main()
