"""Brings all ranks to a halt at one step boundary, with no message on the step path until one is wanted.

Each rank first says which boundary it will reach next, and holds there. All then go on to the furthest of these.
"""

from enum import Enum, auto

from ttp.core.messages import Action, Reply
from ttp.core.state import JobState


class _Progress(Enum):
    NONE = auto()
    UNKNOWN = auto()
    ASKING = auto()
    GATHERING = auto()
    REACHED = auto()


class Halt:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._progress = _Progress.NONE
        self._generation: int | None = None
        self._order = self._step = 0
        self._awaited: set[int] = set()

    @property
    def step(self) -> int | None:
        """That at which all ranks wait, if they do."""
        reached = self._progress is _Progress.REACHED and self._generation == self._state.generation
        return self._step if reached else None

    @property
    def target(self) -> int | None:
        """The step that the ranks have agreed on, and have yet to reach."""
        return self._step if self.begun and self._progress is _Progress.GATHERING else None

    @property
    def begun(self) -> bool:
        return self._progress is not _Progress.NONE and self._generation == self._state.generation

    def start_over(self) -> None:
        """Orders or answers may have been lost, so some ranks may hold and others not."""
        self._progress, self._generation = _Progress.UNKNOWN, self._state.generation

    def keep(self, *, wanted: bool) -> None:
        """After every event while the ranks train, and so before they hear that they may resume."""
        state = self._state
        resuming, self._generation = self._generation != state.generation, state.generation
        if resuming:
            self._progress = _Progress.NONE
        if wanted and resuming:
            self._step = state.step
            self._enter(_Progress.GATHERING, Action.HALT)
        elif wanted and self._progress in (_Progress.NONE, _Progress.UNKNOWN):
            self._step = 0
            self._enter(_Progress.ASKING, Action.HOLD)
        elif not wanted and self._progress is not _Progress.NONE:
            self._enter(_Progress.NONE, Action.CONTINUE)

    def on_reply(self, rank: int, reply: Reply) -> bool:
        """Whether it says that the rank has halted."""
        current = reply.order == self._order and self._generation == self._state.generation
        if not current or rank not in self._awaited or reply.boundary is None:
            return False
        self._awaited.remove(rank)
        self._step, halted = max(self._step, reply.boundary), self._progress is _Progress.GATHERING
        if not self._awaited and halted:
            self._progress, self._state.step = _Progress.REACHED, self._step
        elif not self._awaited:
            self._enter(_Progress.GATHERING, Action.HALT)
        return halted

    def _enter(self, progress: _Progress, action: Action) -> None:
        state = self._state
        order = state.new_order(action, step=self._step)
        self._progress, self._order, self._awaited = progress, order.number, set(state.active())
        state.send(state.active(), order)
