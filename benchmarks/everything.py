"""Runs every benchmark that needs no GPU, and writes results.md and recovery.png."""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from cases import Case, measure, plot, table
from isolation import isolate
from systems import PEERS
from trials import HERE, LAST_SAVE, NO_SPARE

ALL = ("ttp", *PEERS)
QUICK = ALL[:-1]  # Stock torchrun only adds its imports to the forked one's time.
RESTARTS = ("ttp", "torchrun-fork")
UNHARMED = ("plain", "plain-batch", "plain-batch-barrier", "ttp", "torchft", "torchft-batch")
CASES = [
    Case("small", "kill", (*QUICK, "ttp-standby", "ttp-reload"), 4),
    Case("once", "kill", ALL, 2),
    Case("small", "exception", QUICK, 4),
    Case("once", "hang", QUICK, 2),
    Case("once", NO_SPARE, ("ttp", "torchft"), 3),
    Case("once", LAST_SAVE, ("ttp",), 3),
    *(Case("tiny", "kill", QUICK, 1, ranks) for ranks in (2, 4, 8)),
    *(Case(model, "kill", QUICK, 1) for model in ("transformer", "convolutional")),
    *(Case(model, "kill", QUICK, 2) for model in ("deeper", "large")),
    Case("huge", "kill", QUICK, 1, ranks=2),
    Case("long-epoch", "kill", RESTARTS, 1),
    Case("slow-set-up", "kill", (*QUICK, "ttp-standby"), 1),
    *(Case("once", "kill", RESTARTS, 2, framework=name) for name in ("lightning", "trainer")),
    *(Case(model, "none", UNHARMED, 2) for model in ("steady", "long-step")),
]
OTHERS = ["processor", "commands", "checkpoint", "transfer", "snapshots", "takeover", "scale", "simulator"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--times", type=int, default=1, help="multiplies the repeats of each case of recovery")
    parser.add_argument("--only", nargs="+", choices=["recovery", *OTHERS], default=["recovery", *OTHERS])
    parser.add_argument("--skip", type=int, default=0, help="the first so many cases of recovery")
    args = parser.parse_args()
    isolate()
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "results.md").open("w") as report:

        def write(text: str) -> None:
            for stream in (report, sys.stdout):
                print(text, file=stream, flush=True)

        cases = {}
        for name in args.only:
            write(f"## {name}\n")
            if name != "recovery":
                write(subprocess.check_output([sys.executable, HERE / f"{name}.py"], text=True))
                continue
            for case in CASES[args.skip :]:
                cases[case] = measure(replace(case, repeats=case.repeats * args.times))
                write(table(case, cases[case]))
                plot(cases, args.out / "recovery.png")


if __name__ == "__main__":
    main()
