"""A cluster manager for one job: python examples/manager.py RUN_DIR

It has one spare machine to give. Once that is used, it has the job shrink and not wait. A rank whose node keeps
raising errors is drained. A real manager would ask its scheduler and its health checks where this one counts.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ttp
from ttp.engine import Engine, IncidentReport, Offer, RankFault, Registered, StopComplete

SPARES, TOLERATED_ERRORS = 1, 2


def manage(engine: Engine) -> None:
    spares, errors, background = SPARES, Counter(), ThreadPoolExecutor()
    reports = engine.reports(manage=True)
    print("managing the job", flush=True)
    for report in reports:
        match report:
            case Registered(rank, host, pid):
                print(f"rank {rank} is process {pid} on {host}")
            case RankFault(rank, kind, cause):
                print(f"rank {rank} has a fault of class {kind}: {cause}")
                errors[rank] += kind != "process"
            case StopComplete(incident, step):
                print(f"incident {incident}: all ranks have stopped, at step {step}")
            case Offer(strategies=strategies):
                choice = strategies[0]
                if choice == "replace" and not spares and "shrink" in strategies:
                    choice = "shrink"
                spares -= choice == "replace" and spares > 0
                try:
                    print(engine.choose(report, choice, parameter=f"spares={spares}").text)
                except ttp.Refused as refusal:  # The controller goes on by itself.
                    print(refusal)
            case IncidentReport():
                print(report.line())
                for rank in [rank for rank, count in errors.items() if count >= TOLERATED_ERRORS]:
                    del errors[rank]
                    background.submit(engine.drain, [rank])  # It takes a while, and offers cannot wait.
        sys.stdout.flush()
    print("the job has ended")


if __name__ == "__main__":
    with Engine(sys.argv[1]) as connection:
        manage(connection)
