"""Times ttp and its peers, interleaved in one run: start-up, a step, and from a fault until all ranks commit one.

After a kill with no spare, it is until the survivors do. For a last save, it is until the checkpoint is published.
"""

import argparse
import itertools
import os
from pathlib import Path

from cases import Case, measure, plot, table
from isolation import isolate
from models import MODELS
from systems import FRAMEWORKS, PEERS, SYSTEMS
from trials import LAST_SAVE, NO_SPARE

FAULTS = ["kill", "exception", "hang", NO_SPARE, LAST_SAVE, "none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["small"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[4])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS[:2])
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["ttp", *PEERS])
    parser.add_argument("--framework", choices=FRAMEWORKS, help="whose own checkpoints the restarts then use")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if set(args.faults) & set(FAULTS[2:5]) and any(MODELS[model].faults > 1 for model in args.models):
        parser.error(f"{', '.join(FAULTS[2:5])} need a model with one fault, such as --models once")
    isolate()
    os.environ["BENCH_DEVICE"] = args.device
    cases = {}
    for model, ranks, fault in itertools.product(args.models, args.ranks, args.faults):
        case = Case(model, fault, tuple(args.systems), args.repeats, ranks, args.framework)
        cases[case] = measure(case)
        print(table(case, cases[case]), flush=True)
    if args.plot:
        plot(cases, args.plot)


if __name__ == "__main__":
    main()
