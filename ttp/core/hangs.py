"""Finds the rank that others wait for. The clock runs only while some rank waits in a collective."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from ttp.core.calls import odd_call, show
from ttp.core.messages import Action, Heartbeat, Wait
from ttp.core.state import JobState
from ttp.core.words import name_ranks

_ANSWER_S = 1.0  # for a probe; a rank that takes longer cannot run Python
_MAX_STACKS = 3


@dataclass(frozen=True)
class Hang:
    """`stuck` ranks are outside any collective, and only their end will free the rest."""

    waited_s: float
    text: str
    details: str
    stuck: Mapping[int, tuple[str, str]]  # by rank: where it is, and its stack
    odd: int  # the likeliest culprit, if all ranks wait


@dataclass
class _Waiter:
    wait: Wait
    since_s: float
    warned: bool = False


@dataclass
class _Probe:
    order: int
    deadline_s: float
    awaited: set[int]
    answers: dict[int, Heartbeat] = field(default_factory=dict)


class Hangs:
    """Lasts for one stretch of training, or for one repair, of which `repairing` has the unfinished ranks."""

    def __init__(self, state: JobState, pulsing: Callable[[int], bool], repairing: Set[int] | None = None) -> None:
        self._pulsing, self.repairing = pulsing, repairing
        self._calls: dict[int, int] = {}
        self.generation = state.generation
        self.deadline_s: float | None = None
        self._state = state
        self._waiters: dict[int, _Waiter] = {}
        self._beats_s: dict[int, float] = {}
        self._started_s = self._excused_until_s = state.now_s
        self._probe: _Probe | None = None
        self._mute: set[int] = set()  # since the last probe, so the next need not wait for them

    def on_heartbeat(self, rank: int, beat: Heartbeat) -> Hang | None:
        now_s, known, progress = self._state.now_s, self._waiters.get(rank), beat.calls + beat.received
        if self.repairing is not None and self._calls.setdefault(rank, progress) != progress:
            self._calls[rank] = progress
            self.excuse(now_s)  # A transfer that is slow but moving is no hang.
        if beat.wait is None:
            self._waiters.pop(rank, None)
        elif known is None or known.wait.serial != beat.wait.serial:
            # The rank's own clock ran on if the job was suspended.
            since_s = max(now_s - beat.wait.seconds, self._beats_s.get(rank, self._started_s))
            self._waiters[rank] = _Waiter(beat.wait, since_s)
            due_s = self._due_s(self._waiters[rank])
            self.deadline_s = due_s if self.deadline_s is None else min(due_s, self.deadline_s)
        self._beats_s[rank] = now_s
        self._mute.discard(rank)
        if self._probe and beat.probe == self._probe.order:
            self._probe.answers[rank] = beat
            self._probe.awaited.discard(rank)
            if not self._probe.awaited:
                return self._conclude(self._probe)
        return None

    def on_tick(self) -> Hang | None:
        """Warns by itself, and returns a hang that has lasted too long."""
        state = self._state
        if self._probe and state.now_s >= self._probe.deadline_s:
            return self._conclude(self._probe)
        self._plan()
        if self._probe is None and self.deadline_s is not None and state.now_s >= self.deadline_s:
            order, asked = state.new_order(Action.PROBE), set(state.connected()) - state.carriers.keys()
            self._probe = _Probe(order.number, state.now_s + _ANSWER_S, asked - self._mute)
            state.send(sorted(asked), order)
            self._plan()
        return None

    def excuse(self, until_s: float) -> None:
        """Waiting before then does not count."""
        self._excused_until_s = max(self._excused_until_s, until_s)

    def _plan(self) -> None:
        due = [self._probe.deadline_s] if self._probe else map(self._due_s, self._waiters.values())
        self.deadline_s = min(due, default=None)

    def _limit_s(self, waiter: _Waiter) -> float:
        own_s, chosen_s = waiter.wait.limit_s or self._state.group_timeout_s, self._state.policy.hang_timeout_s
        if chosen_s is None:
            return own_s
        # In set-up one rank often prepares the data for all.
        return chosen_s if self._state.layout else max(chosen_s, own_s)

    def _since_s(self, waiter: _Waiter) -> float:
        return max(waiter.since_s, self._excused_until_s)

    def _due_s(self, waiter: _Waiter) -> float:
        limit_s = self._limit_s(waiter)
        return self._since_s(waiter) + (
            limit_s if waiter.warned else min(self._state.policy.hang_warning_s, limit_s / 2)
        )

    def _conclude(self, probe: _Probe) -> Hang | None:
        state, self._probe, self._mute = self._state, None, self._mute | probe.awaited
        waits = {rank: beat.wait for rank, beat in probe.answers.items() if beat.wait}
        # One that is slow to answer is still innocent if it was waiting well after the hang began.
        answered = (waiter.since_s for rank, waiter in self._waiters.items() if rank in waits)
        began_s = min(answered, default=state.now_s) + state.policy.heartbeat_s
        for rank in self._waiters.keys() - probe.answers.keys():
            if self._beats_s[rank] > began_s:
                waits[rank] = self._waiters[rank].wait
        self._waiters = {rank: waiter for rank, waiter in self._waiters.items() if rank in waits}
        due = {rank: waiter for rank, waiter in self._waiters.items() if state.now_s >= self._due_s(waiter)}
        hang = None
        if due:
            waited_s = state.now_s - min(map(self._since_s, due.values()))
            hang = self._diagnose(set(due), waits, probe.answers, waited_s)
            if self.repairing is not None and not hang.stuck:  # Ranks have different parts in a repair.
                hang = None
                self.excuse(state.now_s)
            elif not any(waiter.warned for waiter in due.values()):
                left_s = min(self._since_s(each) + self._limit_s(each) for each in due.values()) - state.now_s
                state.notify(f"possible hang: {hang.text}; acting in {max(left_s, 0):.1f} s", hang.details)
                hang = None
                for waiter in self._waiters.values():
                    waiter.warned = True
            else:
                self.excuse(state.now_s)
        self._plan()
        return hang

    def _diagnose(
        self, overdue: set[int], waits: Mapping[int, Wait], answers: Mapping[int, Heartbeat], waited_s: float
    ) -> Hang:
        involved = self._awaited_by(overdue, waits)
        if self.repairing is not None:
            involved = overdue | (involved & self.repairing)
        waiting = {rank: waits[rank] for rank in sorted(involved) if rank in waits}
        stuck = {rank: self._locate(rank, answers.get(rank)) for rank in sorted(involved - waits.keys())}
        if stuck:
            causes = [f"rank {rank} is stuck {where}" for rank, (where, _) in list(stuck.items())[:_MAX_STACKS]]
            text = f"{', '.join(causes)}; {name_ranks(waiting)} waited {waited_s:.1f} s in {show(waits[min(overdue)])}"
            stacks = {rank: stack for rank, (_, stack) in stuck.items()}
        else:
            odd, text = odd_call(waiting) or (
                [min(waiting)],
                f"{name_ranks(waiting)} wait in {show(waits[min(overdue)])}",
            )
            text += f", for {waited_s:.1f} s"
            stacks = {rank: answers[rank].stack if rank in answers else "" for rank in odd}
        shown = [(rank, stack) for rank, stack in stacks.items() if stack][:_MAX_STACKS]
        details = "".join(f"Stack of rank {rank} (most recent call last):\n{stack}" for rank, stack in shown)
        return Hang(waited_s, text, details, stuck, min(stacks))

    def _locate(self, rank: int, beat: Heartbeat | None) -> tuple[str, str]:
        if beat:
            return f"in {beat.phase} at step {beat.step}", beat.stack
        if not self._state.members[rank].connected:
            return "before joining the job", ""
        return ("with the GIL held" if self._pulsing(rank) else "with no sign of life"), ""

    def _awaited_by(self, overdue: set[int], waits: Mapping[int, Wait]) -> set[int]:
        """A rank that nobody needs may be busy for as long as it likes."""
        involved, unexplored = set(overdue), list(overdue)
        while unexplored:
            if wait := waits.get(unexplored.pop()):
                if not wait.peers:
                    return set(self._state.active())
                unexplored += set(wait.peers) - involved
                involved.update(wait.peers)
        return involved
