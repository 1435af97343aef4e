"""Phrases that several of the core's messages share."""

from collections.abc import Iterable

TRAINING_IS_OVER = "training has reached its end, and the job ends by itself."
GIVEN_UP = "the job has given up on this process, which was rank {}."

_MAX_RUNS = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0-5, 7"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MAX_RUNS]]
    rest = sum(map(len, runs[_MAX_RUNS:]))
    return f"rank{'s' * (sum(map(len, runs)) != 1)} {', '.join(parts)}" + f" and {rest} more" * bool(rest)
