"""Forward and backward passes in a shrunk job whose copies of the model each span several ranks, a team.

A team's own collectives run as usual in every turn. Teams have different numbers of turns, so DDP's and FSDP's
averaging between them is answered on the spot, as if all had the same batch, and is made up for after the last turn.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ttp.torch import absentees
from ttp.torch.averaging import average
from ttp.torch.dtensors import local
from ttp.torch.plane import DataPlane
from ttp.torch.protected import Protected
from ttp.torch.work import Call, StableWork, finished


class TeamPasses:
    half_synchronised = False

    def __init__(self, plane: DataPlane, protected: Protected, team: frozenset[int]) -> None:
        self._plane, self._protected, self._team = plane, protected, team
        self._owed: set[tuple[int, ...]] = set()  # the groups that have yet to average
        self._sums: dict[torch.Tensor, torch.Tensor] = {}  # of the earlier turns' gradients
        self._repeating = False
        self._outer, plane.interceptor = plane.interceptor, self._intercept

    def end_first_turn(self) -> None:
        """All teams have this turn, so what DDP does once must happen in it."""
        self._protected.wrappers.settle()

    def repeat(self) -> None:
        """Each turn starts with no gradients, as a pipeline scales those that it finds."""
        self._repeating = True
        for parameter in self._protected.parameters:
            if (gradient := parameter.grad) is None:
                continue
            if parameter in self._sums:
                local(self._sums[parameter]).add_(local(gradient))
            else:
                self._sums[parameter] = gradient.detach().clone()  # It may be a view of DDP's bucket.
            parameter.grad = None

    def close(self) -> None:
        self._plane.interceptor = self._outer
        if self._sums:
            self.repeat()
        for parameter, total in self._sums.items():
            parameter.grad = total

    def average(self) -> bool:
        by_group: dict[Any, list[torch.Tensor]] = {}
        for group, parameters in self._replicating_groups():
            if group.ranks in self._owed:
                by_group.setdefault(group, []).extend(parameters)
        for group, parameters in by_group.items():
            average(parameters, group)
        return bool(by_group)

    def _replicating_groups(self) -> list[tuple[Any, Collection[torch.Tensor]]]:
        wrappers = [(each.process_group, each._module_parameters) for each in self._protected.wrappers.all]
        return [*wrappers, *self._protected.sharders.replicating_groups()]

    def _intercept(self, call: Call, perform: Callable[[], StableWork]) -> StableWork:
        """Other calls between teams have been refused by now."""
        if self._team.issuperset(call.ranks) or not (self._repeating or call.operation == "allreduce"):
            return self._outer(call, perform) if self._outer else perform()
        if call.operation == "allreduce":
            self._owed.add(call.ranks)
            for tensor in () if absentees.is_average(call) else call.outputs():
                tensor.detach().mul_(len(call.ranks))
        return finished(call)
