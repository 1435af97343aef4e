"""Passes on to a carried rank what the script did to its carrier's private state outside the loop over the batches.

That code runs once in each process. Most of what it changes is alike on all ranks, such as a scheduler or an average of
the weights, and a value that was alike before is taken to be alike after.
"""

from collections.abc import Collection
from typing import Any

from ttp.torch.packing import dumps, loads


def follow(
    guest: bytes, before: bytes, after: bytes, per_rank: Collection[str], *, gradients: bool
) -> tuple[bytes, bool]:
    """All three are notes. Returns the guest's new one, and whether that is what its own process would have had."""
    own, old, new = loads(guest), loads(before), loads(after)
    exact = old["generators"] == new["generators"] and all(
        _same(old["objects"][n], new["objects"][n]) for n in per_rank
    )
    own["objects"], objects_exact = _merge(own["objects"], old["objects"], new["objects"], overrule=False)
    # Statistics that differ a little between ranks are better borrowed than left to go stale.
    own["buffers"], buffers_exact = _merge(own["buffers"], old["buffers"], new["buffers"], overrule=True)
    if gradients:
        own["gradients"] = new["gradients"]
    return dumps(own), exact and objects_exact and buffers_exact


def _merge(own: Any, old: Any, new: Any, *, overrule: bool) -> tuple[Any, bool]:
    if _same(old, new):
        return own, True
    if _same(own, old):
        return new, True
    if not all(isinstance(each, dict) for each in (own, old, new)):
        return new if overrule else own, False
    exact = True
    for key in old.keys() - new.keys():
        own.pop(key, None)
    for key, value in new.items():
        own[key], followed = (
            _merge(own[key], old[key], value, overrule=overrule) if key in own and key in old else (value, True)
        )
        exact &= followed
    return own, exact


def _same(one: Any, other: Any) -> bool:
    return dumps(one) == dumps(other)
