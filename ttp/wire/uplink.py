"""A rank's or a launcher's link to whichever controller leads.

It keeps a stream to each of them. A backup says nothing until it takes over, so no timeout here lies on that path.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ttp.core.messages import (
    Closed,
    Controllers,
    Heartbeat,
    Hello,
    LauncherHello,
    Leaderless,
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
_ANSWER_S = 1.5  # for a leader to answer a ping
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
        self._hello, self._dialer = replace(hello, token=secrets.randbits(63) + 1), dialer
        self._unsettled = Unsettled()
        self._lines: dict[str, Line] = {}
        self._leader: Line | None = None
        self._listener: Listener | None = None
        self._sending, self._receiving = threading.RLock(), threading.RLock()  # A signal handler may send.
        self._answered, self._listening = threading.Event(), threading.Event()
        self._refusal = ""
        self._term = self._incarnation = 0
        self._bound = self._closed = False  # to a controller that only saves
        self._doubted_s: float | None = None  # since when the leader has been gone, or has not answered
        self._offers_s: dict[str, float] = {}
        self._absence: threading.Timer | None = None
        self._keep_lines(addresses)

    @property
    def problem(self) -> str:
        return next(filter(None, (line.problem for line in list(self._lines.values()))), "")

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
            f"there, and that {self._dialer.credentials} has its credentials."
            + f" The last error: {problem}"
            * bool(problem)
        )

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        self._listening.set()

    def send(self, body: object, generation: int = 0) -> None:
        with self._sending:
            self._unsettled.on_sent(body, generation)
            if self._leader:
                self._leader.send(self._encode(body, generation))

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
            body, entitled = envelope.body, envelope.term >= self._term and not self._bound
            if self._closed:
                return
            if isinstance(body, Welcome):
                if not (self._doubted_for(_ANSWER_S / 2) and not self._bound if body.saving else entitled):
                    return
                first = not self._hello.run
                self._follow(line, envelope, body)
                if first:
                    self._listening.wait()
                    return
            elif isinstance(body, Leaderless):
                self._on_leaderless(line)
                return
            elif isinstance(body, Refusal) and not self._hello.run:
                self._refuse(body.reason)
                return
            elif isinstance(body, Refusal) and entitled:
                pass
            elif line is not self._leader or (envelope.term, envelope.incarnation) != (self._term, self._incarnation):
                return
            self._doubted_s = None
            if isinstance(body, Controllers):
                self._keep_lines(body.addresses)
            with self._sending:
                self._unsettled.on_received(body, envelope.generation)
            if self._listener:
                self._listener.receive(envelope)

    def on_broken(self, line: Line, refusal: str) -> None:
        with self._receiving:
            if refusal and not self._hello.run:
                self._refuse(refusal)
            elif line is self._leader:
                self._lose_leader()

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self._answered.set()

    def _follow(self, line: Line, envelope: Envelope, welcome: Welcome) -> None:
        with self._sending:
            self._leader, self._term, self._incarnation = line, envelope.term, envelope.incarnation
            self._bound, self._doubted_s = welcome.saving, None
            if not self._hello.run:
                self.welcome, self.first_generation = welcome, envelope.generation
                self._hello = replace(self._hello, run=welcome.run)
                for other in self._lines.values():
                    if other is not line:
                        other.send(self.greeting())
            for body, generation in self._unsettled.messages():
                line.send(self._encode(body, generation))
            line.beat_with(lambda: self._beat(line), welcome.heartbeat_s)
            self._stop_waiting()
        self._keep_lines(() if welcome.saving else welcome.controllers)
        self._answered.set()
        if self._listener:
            self._listener.on_absence(False)

    def _lose_leader(self) -> None:
        with self._sending:
            self._leader, self._doubted_s = None, self._doubted_s or time.monotonic()
            self._bound = False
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

    def _on_leaderless(self, line: Line) -> None:
        if self._bound or not self._listener:
            return
        if line is self._leader:
            self._lose_leader()
            return
        now_s = self._offers_s[line.address] = time.monotonic()
        self._doubted_s = self._doubted_s or now_s
        self.send(Ping())
        patience_s = self.welcome.quorum_timeout_s
        stuck = self._doubted_for(patience_s) and self._listener.stuck_s() >= patience_s
        # All that hear the same controllers turn to the same one.
        first = min(address for address, offer_s in self._offers_s.items() if now_s - offer_s < 2 * _ANSWER_S)
        if line.address == first and self._doubted_for(_ANSWER_S) and (stuck or self._unsettled.urgent):
            line.send(encode(Envelope(Plea())))

    def _doubted_for(self, seconds: float) -> bool:
        return self._doubted_s is not None and time.monotonic() - self._doubted_s >= seconds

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
                    self._lines[address] = Line(address, self._dialer, self)
                    self._lines[address].thread.start()

    def _beat(self, line: Line) -> bytes | None:
        return self._encode(*self._listener.beat()) if self._listener and line is self._leader else None

    def _encode(self, body: object, generation: int) -> bytes:
        return encode(Envelope(body, self._term, generation, self._incarnation))
