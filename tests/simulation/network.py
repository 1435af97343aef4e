"""Hosts, their controllers, and the streams between them. The seats, switchboards and allegiances are the real ones."""

from collections import deque
from dataclasses import replace

from ttp.controller.switchboard import Switchboard
from ttp.core.allegiance import Allegiance, Verdict
from ttp.core.council import Tell
from ttp.core.events import Answer, Send, ToNode
from ttp.core.messages import Controllers, Evict, Leaderless, Ping, Plea, Promote, Replace, Welcome
from ttp.core.seat import Seat, SteppedDown, TookOver
from ttp.core.unsettled import Unsettled
from ttp.wire.codec import Envelope, Frame, decode, encode


class Controller:
    def __init__(self, world, host, number):
        self.world, self.host, self.address = world, host, f"{host}:{number}"
        self.seat = Seat(f"{self.address}/{number:x}", world.policy.silence_timeout_s)
        self.board = Switchboard(self.seat, self.handle, self.on_waiting)
        self.alive, self.frozen, self.streams = True, False, []
        self._tick_s, self._flushing = None, False
        self._offset_s = world.rng.random() * 1000  # No two hosts have the same clock.
        world.controllers[self.address] = self
        self.flush()

    @property
    def now(self):
        return self.world.now + self._offset_s

    def handle(self, event):
        self.world.observe(self, event)
        if self.seat.handle(event, self.now) and not self._flushing:
            self._flushing = True
            self.world.later(0, self.flush)

    def on_waiting(self, message):
        if isinstance(message, Plea):
            self.seat.on_plea(self.now)
            self.flush()

    def hear(self, sender, note):
        if self.frozen:
            self.world.later(0.5, self.hear, sender, note)
        elif self.alive:
            self.seat.on_note(note, self.now) if note else self.seat.on_gone(sender, self.now)
            self.flush()

    def tick(self, due_s):
        if self.frozen:
            self.world.later(0.5, self.tick, due_s)
        elif self.alive and due_s == self._tick_s:
            self._tick_s = None
            self.seat.on_tick(self.now)
            self.flush()

    def flush(self):
        seat, board, world, self._flushing = self.seat, self.board, self.world, False
        for output in seat.flush(self.now) if self.alive else ():
            world.on_output(self, output)
            match output:
                case Tell(address, note):
                    world.pass_note(self, address, note)
                case Send() | ToNode() | Replace() | Promote() | Evict():
                    board.route(output)
                case Answer(message=Welcome() as welcome):
                    welcome = replace(welcome, run=seat.council.run, controllers=seat.controllers)
                    board.answer(replace(output, message=welcome))
                case Answer():
                    board.answer(output)
                case Controllers():
                    board.tell(board.welcomed(), output)
                case Leaderless():
                    board.tell(board.peers.values(), output)
                case TookOver() if seat.job:
                    board.take_over()
                case SteppedDown():
                    board.step_down()
        due_s = max(seat.deadline_s - self._offset_s, world.now) + 1e-4
        if self.alive and due_s < 10**6 and (self._tick_s is None or due_s < self._tick_s - 1e-3):
            self._tick_s = due_s
            world.later(due_s - world.now, self.tick, due_s)

    def kill(self):
        self.alive, self.frozen = False, False
        for stream in list(self.streams):
            stream.sever()
        for address in self.world.controllers:
            self.world.pass_note(self, address, None)


class Stream:
    """As TCP, it loses nothing unless it breaks, and stalls while its way is cut."""

    def __init__(self, client, controller):
        self.world, self.client, self.controller, self.address = client.world, client, controller, ("", id(self))
        self.caller, self.broken = controller.board.accept(self), False
        self._queues = {"up": deque(), "down": deque()}
        controller.streams.append(self)
        self.world.streams.append(self)

    def send(self, data, lane=0, way="down"):
        if not self.broken:
            self._queues[way].append(data)
            self.world.carry((way, self), self.pump, way)

    def end(self):
        self.sever()

    def sever(self):
        if not self.broken:
            for way, queue in self._queues.items():
                arriving = self.world.rng.randint(0, len(queue))
                self._queues[way] = deque(list(queue)[:arriving])
                self.send(None, way=way)
            self.broken = True
            self.controller.streams.remove(self)

    def pump(self, way):
        queue, client, controller = self._queues[way], self.client, self.controller
        stalled = controller.frozen if way == "up" else client.deaf
        if not queue or stalled or not self.world.reaches(client.host, controller.host):
            return
        data = queue.popleft()
        if way == "down":
            client.hear(self, data and decode(data))
        elif controller.alive:
            self.caller.on_frame(Frame([(0, data)], ())) if data else self.caller.on_end()
        if queue:
            self.world.later(0, self.pump, way)

    def wake(self):
        for way in self._queues:
            self.world.carry((way, self), self.pump, way)


class Client:
    """What `Uplink` does with threads."""

    def __init__(self, world, host, hello, owner, addresses):
        self.world, self.host, self.hello, self.owner = world, host, hello, owner
        self.allegiance, self.unsettled, self.streams, self.alive = Allegiance(), Unsettled(), {}, True
        self.keep(addresses)

    @property
    def deaf(self):
        return getattr(self.owner, "frozen", False)

    def keep(self, addresses):
        wanted = list(dict.fromkeys(filter(None, [self.allegiance.leader, *addresses])))
        for address in [address for address in self.streams if address not in wanted]:
            if stream := self.streams.pop(address):
                stream.sever()
        for address in wanted:
            if address not in self.streams:
                self.streams[address] = None
                self.dial(address)

    def dial(self, address):
        controller = self.world.controllers[address]
        if not self.alive or self.streams.get(address, True) is not None or not controller.alive:
            return
        if self.deaf or not self.world.reaches(self.host, controller.host):
            self.world.later(0.5, self.dial, address)
        else:
            self.streams[address] = Stream(self, controller)
            self.streams[address].send(encode(Envelope(self.hello)), way="up")

    def send(self, body, generation=0):
        self.unsettled.on_sent(body, generation)
        if self.alive and (stream := self.streams.get(self.allegiance.leader)):
            stream.send(encode(Envelope(body, self.allegiance.term, generation, self.allegiance.incarnation)), way="up")

    def hear(self, stream, envelope):
        address, allegiance, now = stream.controller.address, self.allegiance, self.world.now
        if not self.alive or self.streams.get(address) is not stream:
            return
        if envelope is None:
            self.streams[address] = None
            if address == allegiance.leader:
                allegiance.lose_leader(now)
            self.world.later(self.world.rng.random() * 0.3, self.dial, address)
            return
        body = envelope.body
        match allegiance.judge(address, body, envelope.term, envelope.incarnation, now):
            case Verdict.FOLLOW:
                if not self.hello.run:
                    self.hello = replace(self.hello, run=body.run)
                    for other in filter(None, self.streams.values()):
                        other.send(encode(Envelope(self.hello)), way="up")
                    self.world.on_welcome(self.owner, envelope)
                for message in self.unsettled.messages():
                    self.send(*message)
                self.keep(() if body.saving else body.controllers)
            case Verdict.OBEY if isinstance(body, Controllers):
                self.keep(body.addresses)
            case Verdict.OBEY | Verdict.TURNED_AWAY:
                self.unsettled.on_received(body, envelope.generation)
                self.world.on_message(self.owner, envelope)
            case Verdict.DOUBT:
                self.send(Ping())
                patience_s = 0 if self.unsettled.urgent else self.world.policy.quorum_timeout_s
                if allegiance.pleads_with(address, now, self.world.stuck_s(self.owner), patience_s):
                    stream.send(encode(Envelope(Plea(), envelope.term)), way="up")

    def close(self):
        self.alive = False
        for stream in filter(None, self.streams.values()):
            stream.sever()
