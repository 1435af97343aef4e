"""Takes the requests of operators and managers, and runs the planned moves, one at a time."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ttp.core import requests
from ttp.core.departures import Departures
from ttp.core.drains import Drains
from ttp.core.growth import Growth
from ttp.core.halt import Halt
from ttp.core.pauses import Pauses
from ttp.core.recovery import Recovery
from ttp.core.schedule import Schedule
from ttp.core.standbys import Standbys
from ttp.core.state import JobState
from ttp.core.strategies import CHOICE_OF_STRATEGIES, SAVE, allowed_strategies
from ttp.core.words import TRAINING_IS_OVER
from ttp.errors import FaultKind, Refused

_MAX_PARAMETER = 1023  # characters
_MAX_CAUSE = 200
_REPORTABLE = (
    requests.PROCESS,
    FaultKind.STATE_INTACT,
    FaultKind.STATE_LOST,
    FaultKind.STATE_CORRUPTED,
    FaultKind.PRECISION,
    FaultKind.COMMUNICATION,
)


class Steering:
    def __init__(self, state: JobState, schedule: Schedule, recover: Callable[[], Recovery]) -> None:
        self.halt, self.pauses = Halt(state), Pauses(state, schedule)
        self.drains, self._growth = Drains(state), Growth(state)
        self.standbys = Standbys(state, self.drains.ranks, self.on_understudy_lost)
        self.departures = Departures(state, self.drains)
        self._state, self._schedule, self._recover = state, schedule, recover
        self._over_in: int | None = None  # the generation in which a rank left its loop

    @property
    def paused(self) -> bool:
        return self.pauses.pausing and self.halt.step is not None

    def on_end_of_training(self) -> None:
        self._over_in = self._state.generation

    def on_understudy_lost(self, rank: int, cause: str, details: str = "", *, unfit: bool = False) -> None:
        self._state.dismiss_understudy(rank)
        role = "new process" if rank in self.drains.ranks() or not self._state.policy.standby else "standby"
        self._state.notify(text := f"the {role} for rank {rank} {cause}", details)
        self.standbys.on_lost(rank, unfit=unfit)
        if unfit:
            self.drains.on_unfit(rank, text)

    def on_request(self, ticket: int, request: requests.Request, recovery: Recovery | None) -> None:
        try:
            self._take(ticket, request, recovery)
        except Refused as refusal:
            self._state.refuse(ticket, str(refusal))

    def advance(self, recovery: Recovery | None, *, training: bool) -> None:
        state, move = self._state, None
        if recovery and recovery.waiting and state.stopping:
            recovery.prefer(SAVE.name)
        if not training:
            return
        if self._over_in == state.generation:
            self.close(TRAINING_IS_OVER)
        elif not recovery:
            self._drain_stragglers()
            self.departures.advance()
            drain, returning = self.drains.advance(), self._growth.advance()
            move = drain or returning
            self.standbys.advance()
        self.pauses.advance(self.halt.step)
        moving = move is not None and (self.halt.begun or not self._schedule.writing)
        self.halt.keep(wanted=self.pauses.wants_halt or moving)
        # Training does not wait for a checkpoint that began during the halt, unless somebody else does.
        busy = self._schedule.writing if self.pauses.pausing else self._schedule.awaited
        if move and self.halt.step is not None and not state.stopping and not busy:
            self._recover().begin_move(move)

    def close(self, reason: str) -> None:
        for part in (self.pauses, self.drains, self._growth):
            part.close(reason)

    def _take(self, ticket: int, request: requests.Request, recovery: Recovery | None) -> None:
        state = self._state
        if state.ended:
            raise Refused("the job has ended.")
        if not state.layout and isinstance(request, requests.DrainRequest | requests.StopTrainingRequest):
            raise Refused("training has not begun. Ask again once every rank has finished its set-up.")
        match request:
            case requests.PauseRequest(limit_s):
                self.pauses.pause(ticket, limit_s)
            case requests.ContinueRequest():
                self.pauses.go_on(ticket)
            case requests.SaveRequest():
                self._schedule.request(
                    lambda step, why: (
                        state.refuse(ticket, why) if why else state.settle(ticket, f"step {step} saved", step)
                    )
                )
            case requests.SaveAndStopRequest():
                self.pauses.stop(ticket)
            case requests.DrainRequest(ranks, node, shrink):
                if not (ranks or node):
                    raise Refused("the drain names no rank and no node. Name one.")
                self.drains.begin(ticket, self._named(ranks, node), shrink=shrink)
                if node and not shrink:
                    state.nodes.hand_over(node, state.members, state.now_s)
            case requests.CancelDrainRequest(ranks, node):
                self.drains.cancel(ticket, self._named(ranks, node), recovery.incident.move if recovery else None)
            case requests.GrowRequest():
                self._growth.grow(ticket)
            case requests.AllowRequest():
                state.settle(ticket, self._allow(request, recovery))
            case requests.StopTrainingRequest(faults):
                state.settle(ticket, self._stop_training(faults))
            case requests.ChooseRequest():
                state.settle(ticket, self._choose(request, recovery))

    def _named(self, ranks: Iterable[int], node: str = "") -> set[int]:
        state, named = self._state, set(ranks)
        if wrong := sorted(rank for rank in named if not 0 <= rank < len(state.members)):
            raise Refused(f"there is no rank {wrong[0]}. Name ranks from 0 to {len(state.members) - 1}.")
        homes = {rank: state.members[rank].node or state.members[rank].host for rank in state.active() if node}
        on_node = {rank for rank, home in homes.items() if home == node}
        if node and not on_node:
            hosts = sorted(set(homes.values()))
            raise Refused(f"no rank trains on {node[:_MAX_CAUSE]!r}. Name one of {', '.join(hosts[:8])}.")
        return named | on_node

    def _allow(self, request: requests.AllowRequest, recovery: Recovery | None) -> str:
        state = self._state
        if not (allowed := allowed_strategies(request.strategies)):
            raise Refused(f"those are no strategies. Name {CHOICE_OF_STRATEGIES}.")
        self._set_parameter(request.parameter)
        state.policy = replace(state.policy, strategies=allowed)
        state.notify(text := f"the strategies allowed are now {', '.join(allowed)}")
        if recovery:
            recovery.on_new_policy()
        return text

    def _choose(self, request: requests.ChooseRequest, recovery: Recovery | None) -> str:
        offer = recovery.open_offer() if recovery else None
        if recovery is None or offer is None or offer.number != request.offer:
            raise Refused(f"offer {request.offer} is not open, so the controller goes by its own policy.")
        try:
            if request.strategy not in offer.strategies:
                raise Refused(f"{request.strategy[:40]!r} is not on offer. Choose from {', '.join(offer.strategies)}.")
            self._set_parameter(request.parameter)
        except Refused as refusal:
            recovery.reconsider()
            raise Refused(f"{refusal} This time the controller goes by its own policy.") from None
        recovery.prefer(request.strategy)
        return f"{request.strategy} is chosen"

    def _set_parameter(self, parameter: str) -> None:
        if len(parameter) > _MAX_PARAMETER:
            raise Refused(f"the parameter has {len(parameter)} characters. Keep it to {_MAX_PARAMETER}.")
        self._state.parameter = parameter

    def _stop_training(self, faults: tuple[requests.RankFault, ...]) -> str:
        state = self._state
        self._named(fault.rank for fault in faults)
        if unknown := [fault.kind for fault in faults if fault.kind not in _REPORTABLE]:
            raise Refused(f"{unknown[0][:40]!r} is no class of fault. Use one of {', '.join(_REPORTABLE)}.")
        if self._over_in == state.generation:
            raise Refused(TRAINING_IS_OVER)
        recovery = self._recover()
        recovery.on_managers_faults(
            [replace(fault, cause=" ".join(fault.cause[:_MAX_CAUSE].split())) for fault in faults]
        )
        return f"the ranks are stopping, in incident {recovery.incident.number}"

    def _drain_stragglers(self) -> None:
        state = self._state
        slow, state.stragglers = state.stragglers, set()
        if slow and state.policy.drain_stragglers and not state.differing:
            for rank in sorted(slow - self.drains.ranks() - state.carriers.keys()):
                self.drains.begin(None, {rank}, reason=", a straggler")
