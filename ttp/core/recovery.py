"""Takes one incident through rounds of: stop everybody, see what is left, run the strategy that `ladder` chooses."""

from collections.abc import Callable
from dataclasses import replace

from ttp.core import findings, orders
from ttp.core.audit import Audit
from ttp.core.incident import Error, Incident
from ttp.core.ladder import Choice, Ladder
from ttp.core.messages import Committed, Fault, Holdings, Lost, Outcome, Reply, StopRequest
from ttp.core.planner import NoPlan, Plan
from ttp.core.state import JobState
from ttp.core.strategies import (
    ADVANCE,
    ARRIVAL,
    LOAD,
    PROOF,
    PUBLISH,
    RELOAD,
    REPLACE,
    RESTORE,
    SAVE,
    SET_UP,
    STOP,
    WRITE,
    Phase,
)
from ttp.errors import FaultKind

_MAX_FINDINGS = 4
_HOLDERS_PATIENCE = 3  # hang timeouts for which the state's only holders may stay busy


class Recovery:
    def __init__(self, state: JobState, number: int) -> None:
        self.closed = False
        self.deadline_s: float | None = None
        self.incident = Incident(number, state.now_s)
        self.phase: Phase | None = None
        self._state = state
        self._holdings: dict[int, Holdings] = {}
        self._audit = Audit()
        self._plan = Plan(0)
        self._phase_started_s = state.now_s
        self._next_phases: list[Phase] = []
        self._order = 0
        self._awaited: set[int] = set()
        self._extensions = 0
        self._closing = False
        self._outdated = False  # the plan, by a loss while replacements were awaited

    @property
    def training(self) -> bool:
        return self.phase in (None, PROOF)

    @property
    def repairing(self) -> set[int] | None:
        return self._awaited if self.phase in (RESTORE, LOAD) else None

    def on_error(self, error: Error) -> None:
        incident, suspect = self.incident, self.incident.suspect
        if self.training:
            incident.suspect = error
            self._stop()
        elif self.phase in (STOP, ADVANCE) and not error.may_be_echo and (not suspect or suspect.may_be_echo):
            incident.suspect = error  # Its echo arrived first.
        findings.note_error(incident, error)

    def on_request(self, request: StopRequest) -> None:
        self.incident.request = self.incident.request or request.reason
        self._give_up(self.incident.request)
        if self.phase in (STOP, ADVANCE) and self.deadline_s is not None:
            self.deadline_s = min(self.deadline_s, self._state.now_s + self._timeout_s(STOP))

    def on_unfit(self, rank: int, fault: Fault) -> None:
        """A replacement failed in its set-up. The next one would run the same code."""
        self.incident.error = Error(rank, fault)
        self._give_up(f"the replacement for rank {rank} failed in its set-up")

    def close_job(self) -> None:
        """Every script has ended, and its last step has no checkpoint. Saving that is no incident."""
        self._closing = True
        self._give_up("the script has ended")

    def on_lost(self, lost: Lost) -> None:
        state, incident = self._state, self.incident
        if state.members[lost.rank].finished:
            state.give_up_on(lost.rank)
        else:
            if incident.suspect and incident.suspect.fault.kind in (FaultKind.COMMUNICATION, FaultKind.OTHER):
                incident.suspect = None
            incident.note_loss(lost, state.policy.max_repeats)
            incident.give_up(state.spend_budget())
            # Asked for at once, so that its set-up overlaps the stop.
            wanted = {REPLACE.name, RELOAD.name} & set(state.policy.strategies) and not incident.hopeless
            state.renew(lost.rank) if wanted else state.give_up_on(lost.rank)
            if wanted and not state.members[lost.rank].launched:
                state.notify(f"rank {lost.rank} {lost.cause}; waiting for another process with RANK={lost.rank}")
        self._holdings.pop(lost.rank, None)
        if self.phase in (STOP, ADVANCE):
            self._arrive(lost.rank)
        elif self.phase is ARRIVAL:  # Losses come in bursts, and one new plan will do for all.
            self._outdated, self.deadline_s = True, state.now_s
        elif self.phase not in (WRITE, PUBLISH) or lost.rank in orders.writers(self._plan):
            self._stop()

    def on_arrival(self, rank: int) -> None:
        if self.phase is ARRIVAL:
            self._arrive(rank)

    def on_committed(self, rank: int, committed: Committed) -> None:
        if self.phase is PROOF:
            self.incident.skipped |= committed.skipped
            self._arrive(rank)

    def on_progress(self, rank: int, step: int) -> None:
        if step > self._plan.step:
            self.on_committed(rank, Committed(step))

    def on_reply(self, rank: int, reply: Reply) -> None:
        if reply.order != self._order or rank not in self._awaited or self.phase in (ARRIVAL, PROOF):
            return
        if reply.error:
            findings.note_error(self.incident, Error(rank, reply.error))
        if self.phase in (STOP, ADVANCE):
            if not reply.holdings:
                summary = reply.error.summary if reply.error else "no state"
                self.on_lost(Lost(rank, self._state.members[rank].incarnation, f"could not stop ({summary})"))
                return
            held = self._holdings[rank] = self._audit.vet(rank, reply.holdings)
            if reply.error and len(self.incident.findings) < _MAX_FINDINGS:
                self.incident.findings.append(f"rank {rank} {held.leaving}")
            findings.note_holdings(self._state, self.incident, rank, held)
        elif reply.error:
            self._fail(Error(rank, reply.error))
            return
        elif reply.checksums and self._state.comparing:
            self._audit.restored[rank] = reply.checksums.values
        self.incident.inexact = self.incident.inexact or reply.inexact
        self._arrive(rank)

    def on_tick(self, excused: Callable[[int], bool]) -> None:
        state = self._state
        if self.phase is None or self.deadline_s is None or state.now_s < self.deadline_s:
            return
        late, limit = sorted(self._awaited), f"{self._timeout_s(self.phase):g} s"
        if self._outdated:
            self._decide()
        elif any(map(excused, late)) and not self.incident.request:
            self.deadline_s = state.now_s + self._timeout_s(self.phase)
        elif self.phase in (STOP, ADVANCE) and self._needs_late_ranks():
            self.deadline_s = state.now_s + self._timeout_s(self.phase)
            self._extensions += 1
        elif self.phase in (STOP, ADVANCE):
            for rank in late:
                self.on_lost(Lost(rank, state.members[rank].incarnation, f"did not stop within {limit}"))
        elif self.phase is ARRIVAL:
            self._give_up(f"no replacement for rank {late[0]} was ready within {limit}")
        else:
            self._fail(Error(late[0], Fault(0, f"rank {late[0]} took over {limit} to {self.phase.name}"), raised=False))

    def await_set_up(self) -> None:
        self.incident.strategy = self.incident.strategy or REPLACE.name
        self._leave_phase()
        self.phase, self.deadline_s, self._outdated = SET_UP, None, False

    def after_set_up(self, step: int) -> None:
        self._plan, self.incident.step, self.incident.distrust = Plan(step), step, ""
        self._enter(PROOF)

    def end_in_set_up(self, outcome: Outcome) -> None:
        self.incident.give_up(outcome.failure)
        self._end(NoPlan("training had not begun"), outcome.traceback)

    def _needs_late_ranks(self) -> bool:
        """They may only be in a long evaluation, and the state would go with them."""
        ladder = Ladder(self._state, self.incident, self._holdings)
        if isinstance(ladder.best, Plan) or self.incident.distrust:
            return False
        return self._extensions + 1 < _HOLDERS_PATIENCE or bool(self.incident.hopeless) or not ladder.can_reload()

    def _timeout_s(self, phase: Phase) -> float:
        policy = self._state.policy
        if phase in (STOP, ADVANCE) and self.incident.request:  # The time that a scheduler gives is short.
            return policy.silence_timeout_s
        if phase in (STOP, ADVANCE):  # Those that have stopped wait as they would in a collective.
            return max(policy.hang_timeout_s or self._state.group_timeout_s, policy.silence_timeout_s)
        return policy.replacement_timeout_s if phase is ARRIVAL else policy.phase_timeout_s

    def _give_up(self, reason: str) -> None:
        self.incident.give_up(reason)
        if self.phase is ARRIVAL:
            self._decide()
        elif self.training:
            self._stop()

    def _fail(self, error: Error) -> None:
        if error.fault.kind is FaultKind.BAD_CHECKPOINT:
            self._state.forget_saved(self._plan.step)
            if self.incident.written == self._plan.step:
                self.incident.written, self.incident.bad_saves = None, self.incident.bad_saves + 1
                self.incident.failures[SAVE.name], self.incident.save_error = (
                    self.incident.bad_saves,
                    error.fault.summary,
                )
            self._state.notify(f"skipping a checkpoint: {error.fault.summary}")
        else:
            self.incident.suspect = error
        self._stop()

    def _stop(self) -> None:
        self._state.generation += 1
        self._holdings.clear()
        self.incident.ballots.clear()
        self._next_phases, self._extensions = [], 0
        self._enter(STOP)

    def _enter(self, phase: Phase) -> None:
        state, incident = self._state, self.incident
        self._leave_phase()
        self.phase = phase
        self._awaited = orders.audience(phase.audience, state, self._plan)
        # A step may take any time, and so may a save that is the last chance.
        last_chance = incident.request or incident.failures[SAVE.name] + 1 >= SAVE.attempts
        unlimited = phase is PROOF or (phase in (WRITE, PUBLISH) and last_chance)
        self.deadline_s, self._outdated = None if unlimited else state.now_s + self._timeout_s(phase), False
        if phase in (RESTORE, LOAD):
            self._audit.expect(self._plan, incident.ballots if state.comparing else {})
        if phase is PUBLISH:
            state.unconfirmed.add(self._plan.step)
        if phase is PROOF:
            order = state.resume_order(
                self._plan.step, skip=state.policy.non_finite == "skip" and self._plan.step in incident.non_finite
            )
        else:
            order = replace(state.new_order(*phase.actions, step=self._plan.step), signal=state.signal)
        if phase.actions:
            self._order = order.number
            orders.send(state, order, self._awaited, self._plan)
        if not self._awaited:
            self._complete()

    def _leave_phase(self) -> None:
        if self.phase:
            spent, name = self.incident.phases_s, self.phase.name
            spent[name] = spent.get(name, 0) + self._state.now_s - self._phase_started_s
        self._phase_started_s = self._state.now_s

    def _arrive(self, rank: int) -> None:
        if rank in self._awaited:
            self._awaited.remove(rank)
            if not self._awaited:
                self._complete()

    def _complete(self) -> None:
        if self.phase is PUBLISH:
            self.incident.written, self.incident.failures[SAVE.name] = self._plan.step, 0
            self._state.note_saved(self._plan.step)
        if self.phase in (STOP, ADVANCE, PUBLISH) or self._outdated:
            self._decide()
        elif self._next_phases:
            self._enter(self._next_phases.pop(0))
        elif self.phase is PROOF:
            self._succeed()
        elif error := self._check_restored():
            self._fail(error)
        else:
            incident = self.incident
            incident.distrust, incident.written = "" if self.phase is LOAD else incident.distrust, None
            self._stop() if incident.hopeless or incident.distrust else self._enter(PROOF)

    def _check_restored(self) -> Error | None:
        wrong = self._audit.conclude(self._state.layout, reloaded=self.phase is LOAD)
        if not wrong:
            return None
        summary = f"rank {min(wrong)} had the wrong checksum after its repair"
        return Error(min(wrong), Fault(self._plan.step, summary, kind=FaultKind.MISMATCH), raised=False)

    def _decide(self) -> None:
        state, incident = self._state, self.incident
        findings.examine(state, incident, self._holdings)
        ladder = Ladder(state, incident, self._holdings)
        choice = ladder.choose()
        if choice and choice.strategy.name == RELOAD.name and findings.going_in_circles(state, incident):
            choice = ladder.choose()
        if choice is None:
            self._end(ladder.best)
        elif choice.plan.finishers:
            self._plan = choice.plan
            self._enter(ADVANCE)
        else:
            self._adopt(choice)

    def _adopt(self, choice: Choice) -> None:
        state, incident, self._plan = self._state, self.incident, choice.plan
        self._audit.disown(choice.plan.outvoted)
        findings.note_choice(state, incident, choice, self._holdings)
        for rank in sorted(choice.renew):
            self._holdings.pop(rank, None)
            state.renew(rank)
        first, *self._next_phases = choice.strategy.phases
        self.await_set_up() if first is SET_UP else self._enter(first)

    def _succeed(self) -> None:
        state, incident = self._state, self.incident
        self._leave_phase()
        findings.note_success(state, incident, self._plan.step)
        # A replacement that was ready before the others had stopped is still a replacement.
        strategy = REPLACE.name if incident.replaced or incident.losses else incident.strategy
        state.commands.append(
            incident.report(state.now_s, RELOAD.name if incident.reloaded else strategy, recovered=True)
        )
        self.closed = True

    def _end(self, best: Plan | NoPlan, traceback: str = "") -> None:
        state, incident = self._state, self.incident
        self._leave_phase()
        self.closed = True
        saved = incident.written
        if saved is None and state.step in state.saved and any(member.done for member in state.members):
            saved = state.step  # The final checkpoint is as good.
        unsaved = f"nothing was saved, as {incident.save_error if isinstance(best, Plan) else best.reason}"
        if self._closing:
            state.notify(f"the script has ended, and {unsaved if saved is None else f'step {saved} is saved'}")
            state.end(Outcome())
            return
        incident.step = saved
        report = incident.report(state.now_s, "" if saved is None else SAVE.name, recovered=False)
        state.commands.append(report)
        failure = "; ".join(
            dict.fromkeys(
                filter(
                    None,
                    [
                        report.cause,
                        incident.hopeless * (incident.hopeless not in report.cause),
                        unsaved * (saved is None),
                    ],
                )
            )
        )
        state.end(Outcome(failure or "no allowed strategy could work", traceback or report.traceback, saved))
