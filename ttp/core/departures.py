"""Drains the nodes that have been given notice or set aside, if the rest can go on without them."""

from ttp.core.drains import Drains
from ttp.core.events import ToNode
from ttp.core.messages import Release, StopRequest
from ttp.core.planner import choose_carriers
from ttp.core.state import JobState
from ttp.errors import Refused

_MAX_LEAVING = 64  # nodes at once; more means that the whole job is being preempted


class Departures:
    def __init__(self, state: JobState, drains: Drains) -> None:
        self.must_stop: StopRequest | None = None  # a notice that the job cannot outlive
        self._state, self._drains = state, drains
        self._leaving = {name for name, node in state.nodes.all.items() if node.leaving}
        self._aside = {name for name, node in state.nodes.all.items() if node.aside}
        self._tried: set[str] = set()

    def on_notice(self, name: str, request: StopRequest) -> None:
        state, node = self._state, self._state.nodes.all[name]
        idle = node.slot is None and not self._training_on(name)
        if name == state.nodes.irreplaceable or not (idle or (request.signal and state.layout)):
            self.must_stop = request
            return
        if not node.leaving:
            node.leaving = request
            self._tried.discard(name)
        self._leaving.add(name)
        if idle:
            self._release(name)
            return
        # The time that is left may be too short for a drain, so the state must be safe elsewhere.
        if len(self._leaving) > _MAX_LEAVING or choose_carriers(state.layout, self._unsafe()) is None:
            self.must_stop = request

    def watch(self, name: str) -> None:
        if self._state.nodes.all[name].aside:
            self._aside.add(name)

    def tidy(self) -> None:
        """A drain that failed, or a launcher that was briefly away, leaves one slot on two nodes."""
        state, nodes = self._state, self._state.nodes
        for name in nodes.lodgers(state.members):
            node = nodes.all[name]
            if node.last_slot is None or node.leaving or self._training_on(name) & self._drains.ranks():
                continue
            owner = nodes.owners[node.last_slot]
            if nodes.hosted(owner, state.members):
                self._aside.add(name)
            elif name not in self._aside and nodes.usable(name, state.now_s):
                nodes.assign(owner, None)
                nodes.assign(name, node.last_slot)

    def advance(self) -> None:
        """While the ranks train and no incident is open."""
        state, nodes = self._state, self._state.nodes
        for name in sorted((self._leaving | self._aside) & nodes.all.keys()) if self._leaving or self._aside else ():
            ranks, leaving = self._training_on(name), nodes.all[name].leaving
            if not ranks:
                self._aside.discard(name)
                self._tried.discard(name)
                if leaving:
                    self._release(name)
            elif ranks & self._drains.ranks():
                continue
            elif name in self._tried:
                self._aside.discard(name)
                self.must_stop = leaving or self.must_stop
            else:
                moving = nodes.all[name].slot is None or nodes.hand_over(name, state.members, state.now_s)
                if moving or leaving:
                    self._drain(name, ranks, shrink=not moving)

    def _drain(self, name: str, ranks: set[int], *, shrink: bool) -> None:
        self._tried.add(name)
        leaving = self._state.nodes.all[name].leaving
        why = (
            "was given notice"
            if leaving
            else "is set aside"
            if self._state.nodes.all[name].aside
            else "has been relieved"
        )
        try:
            self._drains.begin(None, ranks, shrink=shrink, reason=f", whose node {name} {why}")
        except Refused:
            self.must_stop = leaving or self.must_stop

    def _unsafe(self) -> set[int]:
        state = self._state
        return {
            rank
            for rank, member in enumerate(state.members)
            if member.node in self._leaving or rank in state.carriers or not member.present
        }

    def _training_on(self, name: str) -> set[int]:
        state = self._state
        return {rank for rank in state.nodes.hosted(name, state.members) if not state.is_newcomer(rank)}

    def _release(self, name: str) -> None:
        state, node = self._state, self._state.nodes.all[name]
        self._leaving.discard(name)
        for rank in state.nodes.ranks_of(node.slot):  # They come back when there is a node for them.
            if rank in state.carriers and not state.members[rank].connected:
                state.members[rank].stranded = True
                state.nodes.stranded.add(rank)
        state.commands.append(ToNode(name, Release()))
