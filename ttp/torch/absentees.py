"""What a collective means for a group that lacks some of its ranks.

A missing rank adds nothing to a reduction, and its place in a gather repeats its carrier's. Rank 0 always has a
stand-in. Calls that have no such meaning keep a job from shrinking.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ttp.torch.work import Call

_REDUCTIONS = ("allreduce", "allreduce_coalesced")
_FLAT_GATHERS = ("_allgather_base", "all_gather_single")
_UNROOTED = frozenset({*_REDUCTIONS, *_FLAT_GATHERS, "allgather", "barrier"})
_ROOTED = ("broadcast", "reduce", "gather")


def objection(call: Call, *, spans_all: bool) -> str:
    if call.operation in _UNROOTED:
        return ""
    if call.operation not in _ROOTED:
        return f"it calls {call.operation}, which needs every rank"
    if spans_all and _option(call, "rootRank") == 0:
        return ""
    return f"it calls {call.operation} in a subgroup, or with a root other than rank 0"


def adapt(call: Call, ranks: Sequence[int], carriers: Mapping[int, int]) -> tuple[Call, Callable[[], None] | None]:
    """The call for the group's live ranks, and what is to be done once it has succeeded."""
    live = [rank for rank in ranks if rank not in carriers]
    if call.operation in (*_REDUCTIONS, "reduce") and _option(call, "reduceOp") == dist.ReduceOp.AVG:
        for tensor in call.outputs():
            tensor.detach().mul_(len(live) / len(ranks))
    if call.operation in _FLAT_GATHERS:
        whole, own = call.args[:2]
        slots, inputs = [part.view_as(own) for part in whole.detach().view(len(ranks), -1)], [own]
        call = Call("allgather", ([slots], inputs))
    if call.operation not in ("allgather", "gather") or not call.args[0]:
        return call, None
    places = dict(zip(ranks, call.args[0][0], strict=True))

    def fill() -> None:
        for rank in places.keys() & carriers.keys():
            places[rank].detach().copy_(places.get(carriers[rank], places[live[0]]))

    return Call(call.operation, ([[places[rank] for rank in live]], *call.args[1:])), torch.no_grad()(fill)


def _option(call: Call, name: str) -> Any:
    return next((getattr(argument, name) for argument in call.args if hasattr(argument, name)), None)
