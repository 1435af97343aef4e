"""Phrases that several of the core's messages share."""

import itertools
from collections.abc import Iterable

TRAINING_IS_OVER = "training has reached its end, and the job ends by itself."
GIVEN_UP = "the job has given up on this process, which was rank {}."

_MAX_RUNS = 8


def name_duration(seconds: float) -> str:
    """Such as "82 ms", "4.1 s" or "2 h 5 min"."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    (large, large_s), (small, small_s) = next(
        pair for pair in itertools.pairwise(units) if round(seconds) >= pair[0][1]
    )
    whole, rest = divmod(round(seconds), large_s)
    return f"{whole} {large}" + f" {rest // small_s} {small}" * (rest >= small_s)


def name_size(size: float) -> str:
    """Such as "512 B" or "1.25 GB"."""
    units = ((1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    scale, unit = next((each for each in units if size >= each[0] * 0.9995), (1, "B"))
    return f"{size / scale:.3g} {unit}"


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
