"""Limits on keys and values: how much a rank may put in the store, and how many go into one message."""

from collections.abc import Iterable

from ttp.core.messages import Entry

MAX_STORE_BYTES = 16 << 20  # from one rank in one generation
_PART_BYTES = 4 << 20
_OVERHEAD_BYTES = 100


def cost(entry: Entry) -> int:
    return len(entry.key) + len(entry.value) + _OVERHEAD_BYTES


def store_is_full(rank: int | None = None) -> str:
    who = "this rank" if rank is None else f"rank {rank}"
    return f"{who} has put over {MAX_STORE_BYTES >> 20} MiB in the store. Keep to small values, such as addresses."


def in_parts(entries: Iterable[Entry]) -> list[tuple[Entry, ...]]:
    """At least one, and each fits into a message."""
    parts: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if size and size + cost(entry) > _PART_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(entry)
        size += cost(entry)
    return list(map(tuple, parts))
