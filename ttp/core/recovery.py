"""Takes one incident through rounds of: stop everybody, see what is left, run the first strategy that can work."""

from collections import defaultdict
from dataclasses import replace

from ttp.core.incident import Incident
from ttp.core.messages import (
    DISCONNECTED,
    Action,
    Fault,
    Holdings,
    Lost,
    Order,
    Outcome,
    PrivateTransfer,
    Replace,
    Reply,
    Transfer,
)
from ttp.core.planner import NoPlan, Plan, Survey, plan_repair, plan_save
from ttp.core.roster import Status
from ttp.core.state import JobState
from ttp.core.strategies import ADVANCE, ARRIVAL, LADDER, REPLACE, RETRY, SAVE, STOP, Audience, Phase, Strategy

# After the last phase: a recovery counts only once every rank has committed a step.
_PROOF = Phase("first step", Audience.PRESENT, (Action.RESUME,))


class Recovery:
    def __init__(self, state: JobState, number: int) -> None:
        self.closed = False
        self.deadline_s: float | None = None
        self._state = state
        self._incident = Incident(number, state.now_s)
        self._holdings: dict[int, Holdings] = {}
        self._plan = Plan(0)
        self._phase: Phase | None = None
        self._phase_started_s = state.now_s
        self._next_phases: list[Phase] = []
        self._order = 0
        self._awaited: set[int] = set()
        self._hopeless = ""  # why training cannot go on, whatever state is left

    def on_fault(self, rank: int, fault: Fault) -> None:
        if self._phase in (None, _PROOF):
            self._incident.suspect = (rank, fault)
            self._stop()

    def on_request(self, reason: str) -> None:
        self._incident.request = reason
        self._give_up(reason)

    def on_unfit(self, rank: int, fault: Fault) -> None:
        """A replacement failed in its set-up. The next one would run the same code."""
        self._incident.error = (rank, fault)
        self._give_up(f"the replacement for rank {rank} failed in its set-up")

    def on_lost(self, lost: Lost) -> None:
        incident = self._incident
        incident.suspect = None
        incident.losses[lost.rank, lost.incarnation] = lost
        incident.deaths[lost.rank] += 1
        if incident.deaths[lost.rank] >= self._state.policy.max_repeats:
            self._hopeless = f"rank {lost.rank} was lost {incident.deaths[lost.rank]} times in a row"
        if self._state.members[lost.rank].status is Status.FINISHED:
            self._hopeless = f"rank {lost.rank} had finished its script"
        self._vacate(lost.rank)
        if self._phase in (STOP, ADVANCE):
            self._arrive(lost.rank)
        elif self._phase is ARRIVAL:
            self._decide()
        elif self._phase in (None, _PROOF) or self._incident.strategy != SAVE.name or lost.rank in self._writers():
            self._stop()

    def on_details(self, lost: Lost) -> None:
        """The launcher knows how a process ended, but the closed connection is often seen first."""
        known = self._incident.losses.get((lost.rank, lost.incarnation))
        if known and known.cause == DISCONNECTED:
            self._incident.losses[lost.rank, lost.incarnation] = lost

    def on_arrival(self, rank: int) -> None:
        if self._phase is ARRIVAL:
            self._arrive(rank)

    def on_committed(self, rank: int) -> None:
        if self._phase is _PROOF:
            self._arrive(rank)

    def on_reply(self, rank: int, reply: Reply) -> None:
        if reply.order != self._order or rank not in self._awaited or self._phase in (ARRIVAL, _PROOF):
            return
        if self._phase in (STOP, ADVANCE):
            if reply.error or not reply.holdings:
                summary = reply.error.summary if reply.error else "no state"
                self.on_lost(Lost(rank, self._state.members[rank].incarnation, f"could not stop ({summary})"))
                return
            self._holdings[rank] = reply.holdings
            self._incident.reached = max(self._incident.reached, reply.holdings.reached)
        elif reply.error:
            self._incident.suspect = (rank, reply.error)
            self._stop()
            return
        self._incident.inexact = self._incident.inexact or reply.inexact
        self._arrive(rank)

    def on_tick(self) -> None:
        if self._phase is None or self.deadline_s is None or self._state.now_s < self.deadline_s:
            return
        late, limit = sorted(self._awaited), f"{self._state.policy.timeout_s(self._phase):g} s"
        if self._phase in (STOP, ADVANCE) and isinstance(plan_save(self._survey()), NoPlan):
            # They may only be in a long evaluation, and the state would go with them.
            self.deadline_s = self._state.now_s + self._state.policy.timeout_s(self._phase)
        elif self._phase in (STOP, ADVANCE):
            for rank in late:
                self.on_lost(Lost(rank, self._state.members[rank].incarnation, f"did not stop within {limit}"))
        elif self._phase is ARRIVAL:
            self._give_up(f"no replacement for rank {late[0]} was ready within {limit}")
        else:
            self._incident.suspect = (late[0], Fault(0, f"TimeoutError: {self._phase.name} took over {limit}"))
            self._stop()

    def _give_up(self, reason: str) -> None:
        self._hopeless = self._hopeless or reason
        if self._phase is ARRIVAL:
            self._decide()
        elif self._phase in (None, _PROOF):
            self._stop()

    def _vacate(self, rank: int) -> None:
        member = self._state.members[rank]
        self._holdings.pop(rank, None)
        if REPLACE.name in self._state.policy.strategies and not self._hopeless:
            # Asked for at once, so that its set-up overlaps the stop.
            member.status = Status.EXPECTED
            member.incarnation += 1
            self._state.commands.append(Replace(rank, member.incarnation))
        else:
            member.status = Status.GONE

    def _allows(self, strategy: Strategy) -> bool:
        allowed = strategy is SAVE or strategy.name in self._state.policy.strategies  # Good state is never dropped.
        if strategy is REPLACE and self._audience(Audience.ABSENT):
            return allowed  # Losses have a limit of their own.
        return allowed and self._incident.failures[strategy.name] < strategy.attempts

    def _stop(self) -> None:
        self._state.generation += 1
        self._holdings.clear()
        self._next_phases = []
        self._enter(STOP)

    def _enter(self, phase: Phase) -> None:
        state = self._state
        self._leave_phase()
        self._phase = phase
        self._awaited = self._audience(phase.audience)
        # A step may take any time.
        self.deadline_s = None if phase is _PROOF else state.now_s + state.policy.timeout_s(phase)
        if phase.actions:
            order = state.new_order(phase.actions, step=self._plan.step)
            self._order = order.number
            self._send(order)
        if not self._awaited:
            self._complete()

    def _leave_phase(self) -> None:
        if self._phase:
            spent, name = self._incident.phases_s, self._phase.name
            spent[name] = spent.get(name, 0) + self._state.now_s - self._phase_started_s
        self._phase_started_s = self._state.now_s

    def _writers(self) -> set[int]:
        plan = self._plan
        return {rank for group in plan.savers for rank in group.ranks} | {move.source for move in plan.private}

    def _audience(self, audience: Audience) -> set[int]:
        match audience:
            case Audience.PRESENT:
                return {rank for rank, member in enumerate(self._state.members) if member.present}
            case Audience.ABSENT:
                return {rank for rank, member in enumerate(self._state.members) if not member.present}
            case Audience.FINISHERS:
                return set(self._plan.finishers)
            case Audience.SAVERS:
                return self._writers()
            case Audience.RENAMER:
                return {self._plan.savers[0].ranks[0]}

    def _send(self, order: Order) -> None:
        """Each rank is told only its own part of the plan."""
        state, plan = self._state, self._plan
        transfers: defaultdict[int, list[Transfer]] = defaultdict(list)
        private: defaultdict[int, list[PrivateTransfer]] = defaultdict(list)
        if Action.REPAIR in order.actions:
            for transfer in plan.transfers:
                transfers[transfer.source].append(transfer)
                transfers[transfer.destination].append(transfer)
            for move in plan.private:
                private[move.source].append(move)
                private[move.owner].append(move)
        elif Action.SAVE in order.actions or Action.RENAME in order.actions:
            order = replace(order, savers=plan.savers, checkpoints=state.checkpoints, inexact=plan.inexact)
            for move in plan.private:
                private[move.source].append(move)
        involved = self._awaited & (transfers.keys() | private.keys())
        for rank in sorted(involved):
            state.send([rank], replace(order, transfers=tuple(transfers[rank]), private=tuple(private[rank])))
        if others := sorted(self._awaited - involved):
            state.send(others, order)

    def _arrive(self, rank: int) -> None:
        if rank in self._awaited:
            self._awaited.remove(rank)
            if not self._awaited:
                self._complete()

    def _complete(self) -> None:
        if self._phase in (STOP, ADVANCE):
            self._decide()
        elif self._next_phases:
            self._enter(self._next_phases.pop(0))
        elif self._phase is _PROOF:
            self._succeed()
        elif self._incident.strategy == SAVE.name:
            self._end(saved=True)
        elif self._hopeless:
            self._stop()
        else:
            self._enter(_PROOF)

    def _decide(self) -> None:
        incident = self._incident
        self._confirm_suspect()
        for rank, held in sorted(self._holdings.items()):
            if held.leaving:
                self._hopeless = self._hopeless or f"rank {rank} {held.leaving}"
        reason = ""
        for strategy in filter(self._allows, LADDER):
            plan = self._plan_for(strategy)
            if isinstance(plan, NoPlan):
                reason = plan.reason or reason
                continue
            self._plan = plan
            if plan.finishers:
                self._enter(ADVANCE)
                return
            if strategy is REPLACE and (culprit := self._evictable()) is not None:
                self._vacate(culprit)
            incident.strategy, incident.step = strategy.name, plan.step
            incident.inexact = plan.inexact or incident.inexact
            incident.replaced |= strategy is REPLACE
            self._next_phases = list(strategy.phases[1:])
            self._enter(strategy.phases[0])
            return
        self._end(saved=False, reason=reason)

    def _confirm_suspect(self) -> None:
        """Everybody has stopped and nobody was lost meanwhile, so the error was a real one."""
        incident = self._incident
        if incident.suspect is None:
            return
        held = self._holdings.get(incident.suspect[0])
        finished = [rank for rank, member in enumerate(self._state.members) if member.status is Status.FINISHED]
        if finished and held and not held.leaving and not incident.strategy:  # It only found them gone.
            incident.request, incident.suspect = f"rank {finished[0]} left its script in the middle of training", None
            self._hopeless = incident.request
            return
        if incident.strategy != SAVE.name or not incident.error:
            incident.error = incident.suspect
        if incident.strategy:
            incident.failures[incident.strategy] += 1
        if incident.strategy == SAVE.name:
            incident.save_error = f"saving raised {incident.suspect[1].summary}"
        if self._state.unproven_errors[incident.suspect[1].location] + 1 >= self._state.policy.max_repeats:
            self._hopeless = self._hopeless or "the same error keeps coming back after the update"
        incident.suspect = None

    def _evictable(self) -> int | None:
        """The live rank that `replace` would end, since an error may stick to a process."""
        error = self._incident.error
        return error[0] if error and all(member.present for member in self._state.members) else None

    def _survey(self) -> Survey:
        members = self._state.members
        return Survey(
            self._state.layout,
            {rank: member.host for rank, member in enumerate(members)},
            self._holdings,
            [rank for rank, member in enumerate(members) if member.declared and member.declared.has_private_state],
        )

    def _plan_for(self, strategy: Strategy) -> Plan | NoPlan:
        members, survey = self._state.members, self._survey()
        if strategy is SAVE:
            return plan_save(survey)
        if self._hopeless or any(member.status is Status.GONE for member in members):
            return NoPlan("")
        if strategy is RETRY:
            return plan_repair(survey) if all(member.present for member in members) else NoPlan("")
        culprit = self._evictable()
        return plan_repair(replace(survey, holdings={r: held for r, held in self._holdings.items() if r != culprit}))

    def _succeed(self) -> None:
        state, incident = self._state, self._incident
        self._leave_phase()
        if incident.error and incident.error[1].location and incident.error[1].step < self._plan.step:
            state.unproven_errors[incident.error[1].location] += 1
        # A replacement that was ready before the others had stopped is still a replacement.
        strategy = REPLACE.name if incident.replaced or incident.losses else incident.strategy
        state.commands.append(incident.report(state.now_s, strategy, recovered=True))
        self.closed = True

    def _end(self, *, saved: bool, reason: str = "") -> None:
        state, incident = self._state, self._incident
        self._leave_phase()
        report = incident.report(state.now_s, SAVE.name if saved else "", recovered=False)
        reasons = [report.cause, self._hopeless]
        if not saved:
            reasons.append(f"nothing was saved, as {incident.save_error or reason}")
        state.commands.append(report)
        failure = "; ".join(dict.fromkeys(filter(None, reasons)))
        state.end(Outcome(failure, report.traceback, self._plan.step if saved else None))
        self.closed = True
