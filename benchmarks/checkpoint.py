"""Times the stall of a background checkpoint, beside a plain memory copy of the same state in the same process.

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
from torch.nn.parallel import DistributedDataParallel

import ttp.torch

CHECKPOINTS = 12
INTERVALS = {"small": 60, "deep": 60, "large": 8}  # steps, enough for each write to finish


def train(every: int) -> None:
    import workload

    job = ttp.torch.init()
    net, optimizer = workload.build()
    model = DistributedDataParallel(net)
    job.protect(model=model, optimizer=optimizer)
    gaps, copies, clones, steps, targets, left = {}, [], [], {}, [], time.perf_counter()
    for step in job.steps(every * CHECKPOINTS + every // 2):
        began = time.perf_counter()
        gaps[step.index] = began - left
        if job.rank == 0 and step.index % every >= every - 2:
            state = [*net.state_dict().values(), *(t for each in optimizer.state.values() for t in each.values())]
            start = time.perf_counter()
            if step.index % 2 and targets:
                for target, tensor in zip(targets, state, strict=True):
                    target.copy_(tensor)
                copies.append(time.perf_counter() - start)
            else:
                targets = [tensor.clone() for tensor in state]
                clones.append(time.perf_counter() - start)
        with step:
            workload.forward_and_backward(model, step.index, job.rank)
            optimizer.step()
            optimizer.zero_grad()
        left = time.perf_counter()
        steps[step.index] = left - began + gaps[step.index]
    usual = statistics.median(gaps.values())
    quiet = statistics.median(seconds for index, seconds in steps.items() if every // 2 <= index % every < every - 2)
    figures = {
        "stalls": {index: gaps[index] - usual for index in range(every, every * CHECKPOINTS + 1, every)},
        "lost": [sum(steps[first + n] - quiet for n in range(every // 2)) for first in range(every, len(steps), every)],
        "copy": statistics.median(copies or [0]),
        "clone": clones[0] if clones else 0,
        "bytes": sum(tensor.nbytes for tensor in targets),
    }
    (workload.DIRECTORY / f"rank-{job.rank}.json").write_text(json.dumps(figures))


def measure(model: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        trial = {"BENCH_DIR": directory, "BENCH_MODEL": model, "BENCH_FAULT": "none", "BENCH_VICTIM": "0"}
        flags = [f"--run-dir={directory}/run", f"--checkpoint-every={INTERVALS[model]}", "--keep-checkpoints=99"]
        command = [sys.executable, "-m", "ttp", "run", "--nproc-per-node=2", *flags, __file__, "--rank"]
        subprocess.run(command, env=os.environ | trial | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
        ranks = [json.loads(Path(directory, f"rank-{rank}.json").read_text()) for rank in range(2)]
        saved = [
            step for step in ranks[0]["stalls"] if Path(directory, f"run/checkpoints/step-{int(step):09d}").exists()
        ]
    first, *later = [max(rank["stalls"][step] for rank in ranks) for step in saved]
    stall, copy, clone = statistics.median(later), ranks[0]["copy"], ranks[0]["clone"]
    cells = [f"{seconds * 1000:.1f}" for seconds in (stall, copy, first, clone, statistics.median(ranks[0]["lost"]))]
    cells.insert(2, f"{stall / copy:.2f}")
    return f"| {model} | {ranks[0]['bytes'] / 1e6:.0f} | {len(saved)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["large", "deep", "small"])
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank:
        torch.set_num_threads(1)
        train(INTERVALS[os.environ["BENCH_MODEL"]])
        return
    rows = [measure(model) for model in args.models]
    print(
        "| Model | MB | Saved | Stall ms | Copy ms | Ratio | First stall ms | First copy ms | All time lost ms |",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
