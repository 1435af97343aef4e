"""Chooses what to do with a stopped job: the first strategy that is allowed and can work."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ttp.core.incident import Incident
from ttp.core.messages import Holdings
from ttp.core.planner import NoPlan, Plan, Survey, plan_repair, plan_save
from ttp.core.roster import Status
from ttp.core.state import JobState
from ttp.core.strategies import RELOAD, REPLACE, RESTART, RETRY, SAVE, Strategy


@dataclass(frozen=True)
class Choice:
    strategy: Strategy
    plan: Plan
    renew: frozenset[int] = frozenset()  # ranks to give to new processes first


class Ladder:
    def __init__(self, state: JobState, incident: Incident, holdings: Mapping[int, Holdings]) -> None:
        self._state, self._incident = state, incident
        members = state.members
        self._survey = Survey(
            state.layout,
            {rank: member.host for rank, member in enumerate(members)},
            holdings,
            [rank for rank, member in enumerate(members) if member.declared and member.declared.has_private_state],
            incident.ballots if state.comparing else {},
        )
        self._absent = not all(member.present for member in members)
        self._leaving = frozenset(
            {rank for rank, held in holdings.items() if held.leaving}
            | {rank for rank, member in enumerate(members) if member.finished}
        )
        self._best: Plan | NoPlan | None = NoPlan(incident.distrust) if incident.distrust else None

    @property
    def best(self) -> Plan | NoPlan:
        """The best state that could be saved."""
        self._best = self._best or plan_save(self._survey)
        return self._best

    def choose(self) -> Choice | None:
        """None when all that is left is to end the job."""
        gone = any(member.status is Status.GONE and not member.finished for member in self._state.members)
        if self._incident.hopeless or gone:
            return self._save()
        return self._retry() or self._replace() or self._reload() or self._save()

    def can_reload(self) -> bool:
        state, members = self._state, self._state.members
        if RELOAD.name not in state.policy.strategies or not all(m.declared and m.declared.can_reload for m in members):
            return False
        # With nothing else left it is worth more attempts.
        attempts = RELOAD.attempts if isinstance(self.best, Plan) else state.policy.max_repeats
        return self._incident.failures[RELOAD.name] < attempts

    def _has_attempts(self, strategy: Strategy) -> bool:
        return self._incident.failures[strategy.name] < strategy.attempts

    def _suspects(self) -> frozenset[int]:
        """The live rank to end, since an error may stick to a process."""
        error = self._incident.error
        if self._absent or self._leaving or self._incident.evicted or error is None or error.rank is None:
            return frozenset()
        return frozenset({error.rank})

    def _repair(self, without: frozenset[int] = frozenset()) -> Plan | NoPlan:
        if self._incident.distrust:
            return self.best
        holdings = {rank: held for rank, held in self._survey.holdings.items() if rank not in without}
        return plan_repair(replace(self._survey, holdings=holdings))

    def _retry(self) -> Choice | None:
        if RETRY.name not in self._state.policy.strategies or self._absent or self._leaving:
            return None
        plan = self._repair() if self._has_attempts(RETRY) else None
        return Choice(RETRY, plan) if isinstance(plan, Plan) else None

    def _replace(self) -> Choice | None:
        if REPLACE.name not in self._state.policy.strategies:
            return None
        renew = self._leaving or self._suspects()
        # Losses have a limit of their own.
        if not (self._absent or self._leaving or ((renew or self._incident.losses) and self._has_attempts(REPLACE))):
            return None
        plan = self._repair(renew)
        if isinstance(plan, NoPlan):
            return None
        best = self.best if renew else plan
        worse = isinstance(best, Plan) and (not plan.inexact, plan.step) < (not best.inexact, best.step)
        return None if worse and self.can_reload() else Choice(REPLACE, plan, renew)

    def _reload(self) -> Choice | None:
        state = self._state
        if not self.can_reload():
            return None
        if save := self._save():  # Live state goes by way of a checkpoint, so that no step is lost.
            return save
        step = self._incident.written if self._incident.written in state.saved else state.reload_step()
        if step is None:
            afresh = isinstance(self.best, NoPlan) and all(member.launched for member in state.members)
            return Choice(RESTART, Plan(0)) if afresh else None
        sticks = not self._has_attempts(RETRY) and REPLACE.name in state.policy.strategies
        return Choice(RELOAD, Plan(step), self._leaving or (self._suspects() if sticks else frozenset()))

    def _save(self) -> Choice | None:
        """Always allowed: good state is never dropped."""
        if isinstance(self.best, NoPlan) or self.best.step == self._incident.written or not self._has_attempts(SAVE):
            return None
        return Choice(SAVE, self.best)
