"""Compares replicas."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ttp.core.messages import Checksums
from ttp.core.replicas import Layout


def checksums_at(checksums: Sequence[Checksums], step: int) -> tuple[int, ...]:
    return next((each.values for each in checksums if each.step == step), ())


def vote(layout: Layout, checksums: Mapping[int, Sequence[int]]) -> set[int] | None:
    """The ranks that differ from most of their replicas, or None if some replicas have no majority."""
    outvoted = set()
    for shards in layout:
        for replicas in shards.holders:
            ballots = {r: checksums[r][shards.kind] for r in replicas if len(checksums.get(r, ())) > shards.kind}
            for winner, count in Counter(ballots.values()).most_common(1):
                if 2 * count <= len(ballots):
                    return None
                outvoted |= {rank for rank, value in ballots.items() if value != winner}
    return outvoted
