"""Admits the nodes' launchers, starts the job on them, and moves work off those that are lost."""

import itertools
from dataclasses import replace

from ttp.core.admission import plain_welcome, protocol_problem
from ttp.core.events import Answer, ToNode
from ttp.core.incident import Incident
from ttp.core.messages import Absent, LauncherHello, Lost, Refusal, Roll
from ttp.core.nodes import Node
from ttp.core.roster import Status
from ttp.core.state import JobState

MAX_SPARE_NODES = 1024
_MAX_NAME = 255
_MAX_REMEMBERED = 256  # lost nodes
_FAILURE_WINDOW_S = 24 * 3600


class Launchers:
    def __init__(self, state: JobState) -> None:
        self._state, self._nodes = state, state.nodes
        self._nodes.late_s = (state.policy.heartbeat_s + state.policy.silence_timeout_s) / 2
        self._names = {node.token: name for name, node in self._nodes.all.items()}
        self._first_free = 0
        self._nodes.heard_s = dict.fromkeys(self._nodes.all, state.now_s)

    def on_hello(self, hello: LauncherHello) -> None:
        state, nodes = self._state, self._nodes
        name = self._names.get(hello.token)
        if name is None:
            if state.ended or state.saving_only:  # It waits for the next run.
                return
            if reason := self._refusal(hello):
                state.commands.append(Answer(hello.token, Refusal(reason)))
                return
            name = self._enrol(hello)
        state.commands.append(Answer(hello.token, replace(plain_welcome(state), node=name)))
        nodes.away.discard(name)
        if state.outcome:
            state.commands.append(ToNode(name, state.outcome))
        elif nodes.launched and not state.saving_only:
            self._call_roll(name)
            state.commands.append(ToNode(name, Absent(tuple(sorted(state.carriers)))))
        self.hear(name)

    def hear(self, name: str) -> None:
        self._nodes.heard_s[name] = self._state.now_s
        if (node := self._nodes.all[name]).lost:
            node.lost = False
            self._nodes.away.discard(name)
            self._state.notify(f"node {name} is back")
            if node.ready:
                self.on_ready(name)

    def on_ready(self, name: str) -> None:
        state, nodes, node = self._state, self._nodes, self._nodes.all[name]
        slots, news = len(state.members) // nodes.ranks_each, not node.ready
        node.ready = True
        if not nodes.launched:
            self._seat(name, slots)
        if len(nodes.owners) == slots and not nodes.launched:
            nodes.launched, nodes.master = True, nodes.all[nodes.owners[0]].master
            for slot, owner in nodes.owners.items():
                for rank in nodes.ranks_of(slot):
                    state.members[rank].node, state.members[rank].launched = owner, True
            for each in nodes.all:
                self._call_roll(each)
        elif news and node.slot is None:
            state.notify(f"node {name} has joined as a spare")
        if news:
            state.forgive_false_starts()

    def on_dropped(self, token: int) -> str | None:
        if name := self._names.get(token):
            self._nodes.away.add(name)
            if not self._nodes.launched:
                self._nodes.assign(name, None)
                self._first_free = 0
                for other, node in self._nodes.all.items():
                    if node.ready and node.slot is None and other not in self._nodes.away:
                        self.on_ready(other)
        return name

    def newly_lost(self, woke_s: float) -> list[str]:
        state, nodes = self._state, self._nodes
        since_s = state.now_s - state.policy.silence_timeout_s
        silent = [name for name, heard_s in nodes.heard_s.items() if heard_s <= since_s and not nodes.all[name].lost]
        if woke_s > since_s:
            return []
        for name in silent:
            nodes.all[name].lost = True
            self.on_dropped(nodes.all[name].token)
            if not nodes.all[name].leaving:
                state.notify(f"node {name} has been out of reach for {state.policy.silence_timeout_s:g} s")
        if silent:
            gone = [name for name, node in nodes.all.items() if node.lost and node.slot is None and name not in silent]
            for name in [name for name in gone if self._is_vacant(name)][:-_MAX_REMEMBERED]:
                del self._names[nodes.all[name].token]
                nodes.remove(name)
        return silent

    def unborn(self, name: str) -> list[Lost]:
        """The processes that the node was to start, and that have not been heard from."""
        state = self._state
        ranks = self._nodes.ranks_of(self._nodes.all[name].last_slot)
        places = [(rank, each) for rank in ranks for each in (state.members[rank], state.understudies.get(rank))]
        return [
            Lost(rank, member.incarnation, f"was lost with node {name}")
            for rank, member in places
            if member and member.node == name and member.status is Status.EXPECTED
        ]

    def rehouse(self) -> bool:
        """Finds nodes for the ranks that have none. Returns whether it found any."""
        state, nodes, found = self._state, self._nodes, False
        for slot in {rank // nodes.ranks_each for rank in nodes.stranded}:
            spare = nodes.spare(state.members, state.now_s, sound=nodes.usable(nodes.owners[slot], state.now_s))
            for rank in sorted(nodes.stranded.intersection(nodes.ranks_of(slot))):
                if not (spare or nodes.can_take(rank, state.now_s)):
                    continue
                nodes.stranded.remove(rank)
                member = state.members[rank]
                if member.stranded and not member.connected:
                    member.false_starts, found = 0, True
                    state.renew(rank)
        return found

    def blame(self, name: str, incident: Incident) -> None:
        """For a lost rank. All that a node loses in one incident counts once."""
        state, node = self._state, self._nodes.all[name]
        if not self._nodes.audible(name, state.now_s):
            incident.lost_nodes.add(name)
        if node.last_failure == incident.number or node.leaving or len(self._nodes.all) == 1:
            return
        recent = (when_s for when_s in node.failures_s if when_s > state.now_s - _FAILURE_WINDOW_S)
        node.failures_s = (*recent, state.now_s)[-state.policy.node_failures :]
        node.last_failure = incident.number
        if len(node.failures_s) == state.policy.node_failures and not node.aside:
            node.aside = f"it has lost ranks {len(node.failures_s)} times in a day"
            state.notify(f"node {name} is set aside, as {node.aside}; it is used only while no other is left")

    def condemn(self, name: str, rank: int) -> None:
        """The device that the node has for this rank."""
        node, local = self._nodes.all[name], rank % self._nodes.ranks_each
        if local not in node.unfit:
            node.unfit, node.aside = (*node.unfit, local), f"the device of its local rank {local} is unfit"
            self._state.notify(f"node {name} is set aside, as {node.aside}; that device is not used again")

    def _refusal(self, hello: LauncherHello) -> str:
        nodes, size = self._nodes, len(self._state.members)
        if problem := protocol_problem("the launcher", hello.protocol):
            return problem
        if hello.world_size not in (0, size) or hello.ranks < 1 or size % hello.ranks:
            return (
                f"the launcher has world size {hello.world_size or f'{hello.ranks} times its nodes'}, but the "
                f"controller's is {size}. Make --nnodes times --nproc-per-node agree with it."
            )
        if nodes.all and hello.job_id[:_MAX_NAME] != self._state.job_id:
            return (
                f"the job here has --rdzv-id {self._state.job_id!r}. Give the same one to join it, "
                "or another --rdzv-endpoint and --run-dir for another job."
            )
        if nodes.all and hello.ranks != nodes.ranks_each:
            return f"the other nodes have {nodes.ranks_each} ranks each. Give every node the same --nproc-per-node."
        holder = nodes.owners.get(-1 if hello.node_rank is None else hello.node_rank)
        if holder and not nodes.launched and nodes.all[holder].node_rank is not None:
            return f"node {holder} has --node-rank {hello.node_rank} already. Give each node its own."
        if len(nodes.all) - len(nodes.away) >= size // hello.ranks + MAX_SPARE_NODES:
            return f"the job has {MAX_SPARE_NODES} spare nodes, which is the limit. Use this node for something else."
        return ""

    def _enrol(self, hello: LauncherHello) -> str:
        """A node that has been restarted gets its name back, and its record with it."""
        state, nodes = self._state, self._nodes
        nodes.ranks_each, state.spares = hello.ranks, max(state.spares, hello.spares)
        host, program = hello.host[:_MAX_NAME] or "node", hello.program[:_MAX_NAME]
        if not nodes.all:
            state.job_id, state.program = hello.job_id[:_MAX_NAME], program
        elif program != state.program:
            state.notify(f"a node on {host} runs {program}, and the first runs {state.program}. Is it of this job?")
        names = itertools.chain([host], (f"{host}#{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in nodes.all or self._is_vacant(name))
        node = Node(hello.token, hello.master, hello.controller, hello.node_rank)
        if old := nodes.all.get(name):
            del self._names[old.token]
            node = replace(node, slot=old.slot, failures_s=old.failures_s, aside=old.aside, unfit=old.unfit)
        nodes.add(name, node)
        self._names[hello.token] = name
        return name

    def _is_vacant(self, name: str) -> bool:
        return name in self._nodes.away and not self._nodes.hosted(name, self._state.members)

    def _seat(self, name: str, slots: int) -> None:
        nodes, node = self._nodes, self._nodes.all[name]
        while self._first_free in nodes.owners:
            self._first_free += 1
        slot = self._first_free if node.node_rank is None else node.node_rank
        if node.slot is None and 0 <= slot < slots and slot not in nodes.owners:
            nodes.assign(name, slot)

    def _call_roll(self, name: str) -> None:
        state = self._state
        processes = [
            state.start_order(rank, member, beside=member is not state.members[rank])
            for rank in self._nodes.ranks_of(self._nodes.all[name].last_slot)
            for member in (state.retiring.get(rank), state.understudies.get(rank), state.members[rank])
            if member and member.node == name and (member.status is not Status.GONE or member.finished)
        ]
        state.commands.append(ToNode(name, Roll(tuple(processes))))
