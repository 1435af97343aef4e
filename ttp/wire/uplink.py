"""A rank's or a launcher's link to whichever controller leads.

It keeps a stream to each of them. A backup says nothing until it takes over, so no timeout here lies on that path.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ttp.core.allegiance import Allegiance, Verdict
from ttp.core.messages import (
    Closed,
    Controllers,
    Heartbeat,
    Hello,
    LauncherHello,
    Ping,
    Plea,
    Refusal,
    Welcome,
)
from ttp.core.unsettled import Unsettled
from ttp.errors import ControllerLost, UsageError
from ttp.wire.addresses import split_address
from ttp.wire.certs import PROCESSOR
from ttp.wire.codec import Envelope, encode
from ttp.wire.line import Dialer, Line

_FLUSH_S = 0.5  # in case the controller is gone
_CLOSE_S = 2


@dataclass(frozen=True)
class Listener:
    """Its functions are called on the link's threads; all but `beat` one at a time."""

    receive: Callable[[Envelope], None]
    beat: Callable[[], tuple[Heartbeat, int]]  # with its generation
    on_absence: Callable[[bool], None]  # True when there has been no leader for too long, False when one is back
    stuck_s: Callable[[], float] = lambda: 0  # for how long training has stood still


class Uplink:
    welcome: Welcome
    first_generation: int

    def __init__(self, hello: Hello | LauncherHello, addresses: Sequence[str], dialer: Dialer) -> None:
        for address in addresses:
            split_address(address)
        dialer.credentials.identity(PROCESSOR)
        self.controllers = tuple(addresses)  # the leader first
        self._hello, self.dialer = replace(hello, token=secrets.randbits(63) + 1), dialer
        self._allegiance, self._unsettled = Allegiance(), Unsettled()
        self._lines: dict[str, Line] = {}
        self._listener: Listener | None = None
        self._sending, self._receiving = threading.RLock(), threading.RLock()  # A signal handler may send.
        self._answered, self._listening = threading.Event(), threading.Event()
        self._refusal = ""
        self._closed = False
        self._absence: threading.Timer | None = None
        self._keep_lines(addresses)

    @property
    def problem(self) -> str:
        """Why the first controller cannot be reached, if that is known."""
        line = self._lines.get(self.controllers[0]) if self.controllers else None
        return line.problem if line else ""

    @property
    def has_leader(self) -> bool:
        return self._leader is not None

    def wait_for_welcome(self, timeout_s: float) -> Welcome:
        self._answered.wait(timeout_s)
        with self._sending:
            if self._hello.run:
                return self.welcome
            problem = self.problem
        self.close()
        if self._refusal:
            raise UsageError(self._refusal)
        raise ControllerLost(
            f"no controller answered at {', '.join(self.controllers)} within {timeout_s:g} s. Check that it runs "
            f"there, and that {self.dialer.credentials} has its credentials."
            + f" The last error: {problem}"
            * bool(problem)
        )

    def also_try(self, addresses: Sequence[str]) -> None:
        """Beside the first, until it is welcome."""
        with self._sending:
            if not self._hello.run:
                self._keep_lines([self.controllers[0], *addresses])

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        self._listening.set()

    def send(self, body: object, generation: int = 0) -> None:
        with self._sending:
            self._unsettled.on_sent(body, generation)
            if leader := self._leader:
                leader.send(self._encode(body, generation))

    def flush(self) -> None:
        """Waits until gRPC has what was sent so far, as the thread that hands it over needs the GIL."""
        if leader := self._leader:
            leader.flush(_FLUSH_S)

    def close(self) -> None:
        self.send(Closed(for_good=True))
        with self._sending:
            self._closed, lines = True, list(self._lines.values())
            self._stop_waiting()
            for line in lines:
                line.close(at_once=line is not self._leader)
        self._answered.set()
        self._listening.set()
        # A thread that is inside gRPC while the interpreter shuts down can crash it.
        for line in lines:
            if line.thread is not threading.current_thread():
                line.thread.join(_CLOSE_S)
                line.close(at_once=True)
                line.thread.join(_CLOSE_S)

    def greeting(self) -> bytes:
        return encode(Envelope(self._hello))

    def on_envelope(self, line: Line, envelope: Envelope) -> None:
        with self._receiving:
            body, first = envelope.body, not self._hello.run
            with self._sending:
                if self._closed or self._lines.get(line.address) is not line:
                    return
                verdict = self._allegiance.judge(
                    line.address, body, envelope.term, envelope.incarnation, time.monotonic()
                )
                if verdict is Verdict.FOLLOW and isinstance(body, Welcome):
                    self._follow(line, body, envelope.generation)
                elif verdict is Verdict.OBEY:
                    self._unsettled.on_received(body, envelope.generation)
            match verdict, body:
                case Verdict.FOLLOW, _ if first:
                    self._listening.wait()
                case Verdict.FOLLOW, _ if self._listener:
                    self._listener.on_absence(False)
                case Verdict.OBEY, Controllers(addresses):
                    self._keep_lines(addresses)
                case Verdict.OBEY, _ if self._listener:
                    self._listener.receive(envelope)
                case Verdict.TURNED_AWAY, Refusal(reason):
                    self._refuse(reason)
                case Verdict.LEADER_GONE, _:
                    self._wait_for_leader()
                case Verdict.DOUBT, _ if self._listener:
                    self.send(Ping())
                    patience_s = 0 if self._unsettled.urgent else self.welcome.quorum_timeout_s
                    if self._allegiance.pleads_with(
                        line.address, time.monotonic(), self._listener.stuck_s(), patience_s
                    ):
                        line.send(encode(Envelope(Plea(), envelope.term)))

    def on_broken(self, line: Line, refusal: str) -> None:
        with self._receiving:
            if refusal and not self._hello.run and len(self._lines) == 1:  # Others may be stale addresses.
                self._refuse(refusal)
            elif line is self._leader:
                self._allegiance.lose_leader(time.monotonic())
                self._wait_for_leader()

    @property
    def _leader(self) -> Line | None:
        return self._lines.get(self._allegiance.leader or "")

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._answered.set()

    def _follow(self, line: Line, welcome: Welcome, generation: int) -> None:
        if not self._hello.run:
            self.welcome, self.first_generation = welcome, generation
            self._hello = replace(self._hello, run=welcome.run)
            for other in self._lines.values():
                if other is not line:
                    other.send(self.greeting())
        self.welcome = replace(self.welcome, node=welcome.node)
        for message in self._unsettled.messages():
            line.send(self._encode(*message))
        line.beat_with(lambda: self._beat(line), welcome.heartbeat_s)
        self._stop_waiting()
        self._keep_lines(() if welcome.saving else welcome.controllers)
        self._answered.set()

    def _wait_for_leader(self) -> None:
        with self._sending:
            if not self._closed:
                self._absence = threading.Timer(self.welcome.controller_timeout_s, self._give_up)
                self._absence.daemon = True
                self._absence.start()

    def _give_up(self) -> None:
        with self._receiving:
            if self._absence is threading.current_thread() and self._listener:
                self._listener.on_absence(True)

    def _stop_waiting(self) -> None:
        if self._absence:
            self._absence.cancel()
        self._absence = None

    def _keep_lines(self, addresses: Iterable[str]) -> None:
        """The first is the leader, which may be known here by another address, such as a proxy's."""
        with self._sending:
            wanted = list(addresses)
            if self._leader:
                wanted[:1] = [self._leader.address]
            self.controllers = tuple(dict.fromkeys(wanted))
            for address in self._lines.keys() - set(wanted):
                self._lines.pop(address).close(at_once=True)
            for address in () if self._closed else self.controllers:
                if address not in self._lines:
                    self._lines[address] = Line(address, self.dialer, self)
                    self._lines[address].thread.start()

    def _beat(self, line: Line) -> bytes | None:
        return self._encode(*self._listener.beat()) if self._listener and line is self._leader else None

    def _encode(self, body: object, generation: int) -> bytes:
        return encode(Envelope(body, self._allegiance.term, generation, self._allegiance.incarnation))
