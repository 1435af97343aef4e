"""Compares the collectives that ranks are in."""

from collections import defaultdict
from collections.abc import Mapping

from ttp.core.messages import Wait
from ttp.core.words import name_ranks

_MAX_CALLS = 3


def odd_call(waits: Mapping[int, Wait]) -> tuple[list[int], str] | None:
    """If the ranks are in different collectives: those in the rarest one, and an account."""
    calls = _by_call(waits)
    if len(calls) < 2:
        return None
    odd = calls[0][1]
    rest = name_calls({rank: wait for rank, wait in waits.items() if rank not in odd})
    return odd, f"a collective was skipped or mismatched: {name_ranks(odd)} called {calls[0][0]} where {rest}"


def name_calls(waits: Mapping[int, Wait]) -> str:
    return " and ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in _by_call(waits)[-_MAX_CALLS:])


def _by_call(waits: Mapping[int, Wait]) -> list[tuple[str, list[int]]]:
    """The rarest first."""
    by_call: defaultdict[str, list[int]] = defaultdict(list)
    for rank, wait in sorted(waits.items()):
        by_call[show(wait)].append(rank)
    return sorted(by_call.items(), key=lambda item: len(item[1]))


def mismatch(waits: Mapping[int, Wait]) -> tuple[list[int], str] | None:
    """Among collectives that were cut short: the first that ranks numbered alike and called differently."""
    by_place: defaultdict[tuple[int, str], dict[int, Wait]] = defaultdict(dict)
    for rank, wait in waits.items():
        if wait.number:
            by_place[wait.number, wait.group][rank] = wait
    return next(filter(None, (odd_call(by_place[place]) for place in sorted(by_place))), None)


def show(wait: Wait) -> str:
    return wait.call + (f" (#{wait.number} of {wait.group})" if wait.number else "")
