"""A cluster manager's part in an incident: the faults that it adds, and the offers that it answers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ttp.core import findings
from ttp.core.audit import Audit
from ttp.core.incident import Error, Incident
from ttp.core.ladder import Ladder
from ttp.core.messages import Fault, Holdings, Lost
from ttp.core.planner import Plan
from ttp.core.requests import PROCESS, Offer, RankFault
from ttp.core.state import JobState
from ttp.core.strategies import SAVE
from ttp.errors import FaultKind


class Offers:
    def __init__(self, state: JobState, incident: Incident) -> None:
        self.open: Offer | None = None  # until the ranks are told what to do
        self._state, self._incident = state, incident
        self._made = self._manager_failed = False

    def new_round(self) -> None:
        self.open, self._made, self._incident.preferred = None, False, ""

    def make(self, ladder: Ladder) -> bool:
        """Once in a round. Returns whether to wait for the manager."""
        state, incident = self._state, self._incident
        routine = incident.faultless and incident.move and not incident.move.open_to_choice
        if self._made or self._manager_failed or not state.managed or incident.hopeless or routine or state.stopping:
            return False
        self._made, offer = True, self.put_up(ladder, state.policy.engine_timeout_s)
        if len(offer.strategies) > 1:
            state.commands.append(offer)
        return len(offer.strategies) > 1

    def put_up(self, ladder: Ladder, seconds: float = 0) -> Offer:
        self._state.offers += 1
        self.open = Offer(
            self._state.offers, self._incident.number, tuple(name for name, _ in ladder.options()), seconds
        )
        return self.open

    def give_up(self, reason: str) -> None:
        self._manager_failed = True
        self._state.notify(f"the manager {reason}, so the controller goes by its own policy")


def is_news(state: JobState, incident: Incident, fault: RankFault) -> bool:
    """A manager may repeat itself, and each new round would undo the work of the last."""
    member = state.retiring.get(fault.rank) or state.members[fault.rank]
    known = (fault.rank, member.incarnation, fault.kind) in incident.reported
    incident.reported.add((fault.rank, member.incarnation, fault.kind))
    return member.present and fault.rank not in state.carriers and not known


def note_faults(state: JobState, incident: Incident, audit: Audit, faults: Iterable[RankFault]) -> None:
    """A process that it condemns may still hold the only good state, so it is stopped like the others."""
    for fault in faults:
        rank, member = fault.rank, state.members[fault.rank]
        cause = "was found faulty by the manager" + f" ({fault.cause})" * bool(fault.cause)
        if fault.kind == PROCESS:
            incident.condemned[rank, member.incarnation] = cause
            incident.give_up(state.spend_budget())
            state.commands.append(replace(fault, incident=incident.number))
        else:
            kind = FaultKind(fault.kind)
            incident.suspect = Error(rank, Fault(state.step, f"rank {rank} {cause}", kind=kind), raised=False)
            findings.note_error(incident, incident.suspect)
            audit.disown([rank] * kind.loses_state)


def pardon_if_unsaved(incident: Incident) -> None:
    """The state matters more than the processes that hold it."""
    if incident.condemned and incident.written is None and incident.failures[SAVE.name] >= SAVE.attempts:
        incident.findings.append(f"the ranks that the manager found faulty go on, as {incident.save_error}")
        incident.condemned.clear()


def not_worth_waiting_for(
    state: JobState, incident: Incident, late: set[int], holdings: Mapping[int, Holdings]
) -> Lost | None:
    """If only condemned ranks have yet to stop, and sound ones hold the state, one of them."""
    processes = [(rank, state.members[rank].incarnation) for rank in late]
    disputed = incident.suspect and incident.suspect.fault.kind is FaultKind.MISMATCH  # so every vote counts
    if disputed or not all(each in incident.condemned for each in processes):
        return None
    sound = {r: held for r, held in holdings.items() if (r, state.members[r].incarnation) not in incident.condemned}
    # A drained rank that stands by may be a step behind.
    best = Ladder(state, incident, {rank: held for rank, held in sound.items() if rank not in state.carriers}).best
    return (
        Lost(*processes[0], incident.condemned[processes[0]]) if isinstance(best, Plan) and not best.inexact else None
    )
