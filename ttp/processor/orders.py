"""Receives the controller's orders on the link's thread, and has the training thread take up those that still count."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from ttp.core.messages import (
    REQUEUE_EXIT_CODE,
    Action,
    Entries,
    Fault,
    Heartbeat,
    Hello,
    Order,
    Ready,
    Refusal,
    Reply,
)
from ttp.errors import FaultKind, Interrupted
from ttp.processor.activity import Activity
from ttp.processor.contexts import (
    Context,
    ExitContext,
    RebuildContext,
)
from ttp.processor.dispatch import Dispatch
from ttp.processor.duties import Duties
from ttp.processor.halting import Halting
from ttp.processor.inbox import Delivery, Inbox
from ttp.processor.saving import Saving
from ttp.processor.signals import Preemption
from ttp.processor.standing import Standing
from ttp.processor.store import Store
from ttp.wire.codec import Envelope
from ttp.wire.uplink import Listener, Uplink

_HALTS = (Action.HOLD, Action.HALT, Action.CONTINUE)
_ASIDE = (Action.PROBE, Action.SNAPSHOT, Action.PUBLISH, *_HALTS)
STOP_HANDLER_S = 30
_REJOIN_PATIENCE_S = 10  # for the controller to see the loss that broke a connection


class Orders:
    def __init__(
        self,
        hello: Hello,
        link: Uplink,
        host: str,
        standing: Standing,
        handlers: Dispatch,
        activity: Activity,
        preemption: Preemption,
    ) -> None:
        self.ended = False
        self.store = self._newest_store = Store(link.first_generation, host, link.send)
        self.saving = Saving(hello.world_size, handlers, self.send, self.report)
        self.halting = Halting(self.send)
        self._hello, self._link, self._standing = hello, link, standing
        self._handlers, self._activity, self._preemption = handlers, activity, preemption
        self._duties = Duties(hello.rank, standing, handlers, activity, self.saving, self.halting)
        self._inbox = Inbox()
        self._ready: Ready | None = None
        self._at_boundary = False
        self._stopping: tuple[int, float] | None = None  # the order and the deadline
        self._advancing: Delivery | None = None
        self._last_order = self._last_aside = 0
        self._last_reply: Reply | None = None
        self._stopped_generation = self._resumed_generation = link.first_generation
        self._let_go_in: int | None = None  # the generation of the last order to resume
        link.listen(Listener(self._receive, self._heartbeat, self._on_absence, self._stuck_s))

    @property
    def stopped(self) -> bool:
        return self._stopped_generation > self._resumed_generation

    def send(self, body: object) -> None:
        self._link.send(body, self._resumed_generation)

    def send_heartbeat(self, probe: int = 0) -> None:
        self._link.send(*self._heartbeat(probe))

    def declare(self, ready: Ready) -> None:
        self._ready = ready
        self._link.send(ready, self.store.generation)

    def report(self, error: BaseException) -> None:
        fault = self._duties.describe(error)
        if not self.stopped or fault.kind is not FaultKind.COMMUNICATION:
            self.send(fault)

    def wait_at_gate(self) -> bool:
        with self._held():
            while self._advancing is None:
                delivery = self._inbox.take()
                if delivery.order.actions == (Action.ADVANCE,):
                    self._advancing = delivery
                elif delivery.order.actions == (Action.STOP,):
                    self._answer_stop(delivery, at_gate=True)
                elif delivery.order.actions != (Action.SNAPSHOT,):
                    self._inbox.put_back(delivery)
                    return False
        return True

    def wait_to_rejoin(self) -> bool:
        return self._inbox.wait(_REJOIN_PATIENCE_S) and self.obey() is Action.REJOIN

    def halt(self, take_snapshot: Callable[[], None]) -> None:
        """Waits at this step boundary until training may pass it. Raises `Interrupted` if the ranks are stopped."""
        step, halting = self._standing.step, self.halting

        def snapshot_is_due() -> bool:
            return (due := self.saving.due) is not None and due.order.step <= step

        while not (self.stopped or halting.try_to_pass(step)):
            if order := halting.agreed(step):
                self._duties.pause(Context(step, self.store.generation, time.monotonic() + order.timeout_s))
                halting.answer(order, step)
            if snapshot_is_due():
                self.saving.background.wait(1)  # If it is still busy, the order comes again.
                take_snapshot()
            abandoned = self._inbox.closed
            if self._inbox.wait_while_halted(
                lambda: not halting.holds(step) or halting.agreed(step) or snapshot_is_due()
            ):
                while not self.stopped:  # The job has ended.
                    self.obey()
            elif abandoned:
                break
        if self.stopped:
            self._at_boundary = True
            raise Interrupted("the ranks were stopped at a step boundary")
        self._duties.resume(Context(step, self.store.generation, math.inf))

    def obey(self) -> Action:
        """Until an order gives the training thread back."""
        with self._held():
            if self._advancing:
                delivery, self._advancing = self._advancing, None
                self._answer_stop(delivery)
            while True:
                delivery = self._inbox.take()
                match delivery.order.actions:
                    case (Action.STOP | Action.ADVANCE,):
                        self._answer_stop(delivery)
                    case (Action.RESUME,):
                        if not self._standing.leaving and self._resume(delivery):
                            return Action.RESUME
                    case (Action.REJOIN,):
                        if not self._standing.leaving and self._rejoin(delivery):
                            return Action.REJOIN
                    case (Action.SNAPSHOT | Action.RELEASE as action,):
                        return action
                    case (Action.EXIT,):
                        self._exit(delivery)
                    case _:
                        self._carry_out(delivery)

    def close(self) -> None:
        self.ended = True
        self._preemption.uninstall()
        self._link.close()
        self._inbox.close()
        self._newest_store._close()
        # A thread that is inside a framework while the interpreter shuts down can crash it.
        self.saving.background.wait(5)

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        self._standing.held = True
        try:
            yield
        finally:
            self._standing.held = False

    def _heartbeat(self, probe: int = 0) -> tuple[Heartbeat, int]:
        self._report_late_stop()
        generation = self._resumed_generation  # first, so that an old step never has a new generation
        return self._activity.heartbeat(self._standing.step, probe), generation

    def _report_late_stop(self) -> None:
        """The link's thread may be stuck in the handler, and the training thread in what it was to end."""
        if (stopping := self._stopping) and time.monotonic() >= stopping[1]:
            self.send(Reply(stopping[0], Fault(self._standing.step, "its stop handler did not return")))

    def _reply(self, reply: Reply) -> None:
        self._last_reply = reply
        self.send(reply)

    def _stuck_s(self) -> float:
        return math.inf if self._standing.held else self._activity.waited_s()

    def _on_absence(self, absent: bool) -> None:
        if self._last_order == sys.maxsize:
            return
        self._preemption.active = not absent
        self._newest_store._abandon(absent)
        self._inbox.close() if absent else self._inbox.reopen()
        if absent:
            seconds = self._link.welcome.controller_timeout_s
            print(
                f"ttp: rank {self._hello.rank} has had no controller for {seconds:g} s, so a fault ends it",
                file=sys.stderr,
            )

    def _receive(self, envelope: Envelope) -> None:
        """On the link's thread."""
        if isinstance(envelope.body, Order):
            self._handlers.parameter = envelope.body.parameter
        match envelope.body:
            case Entries() as entries if envelope.generation == self._newest_store.generation:
                self._newest_store._receive(entries)
            case Order() as order if order.actions[0] in _ASIDE:
                if order.number > self._last_aside and envelope.generation == self._newest_store.generation:
                    self._last_aside = order.number
                    self._deliver_aside(Delivery.now(order, self._newest_store))
            case Order(actions=(Action.RESUME,)) if envelope.generation == self._let_go_in:
                pass  # A controller says it again if a stream has broken.
            case Order() as order if order.number > self._last_order:
                self._deliver(order, envelope.generation)
            case Order() as order if self._last_reply and order.number == self._last_order == self._last_reply.order:
                self.send(self._last_reply)
            case Refusal(reason) if self._last_order < sys.maxsize:
                self._deliver(Order(0, (Action.EXIT,), 0, failure=reason), envelope.generation)

    def _deliver_aside(self, delivery: Delivery) -> None:
        """These do not cut a step short."""
        if Action.PROBE in delivery.order.actions:
            self.send_heartbeat(delivery.order.number)
        elif delivery.order.actions[0] in _HALTS:
            self.halting.on_order(delivery.order, self._standing.step)
            self._inbox.wake()
        elif Action.PUBLISH in delivery.order.actions:
            self.saving.publish_in_background(delivery)
        else:
            self.saving.due = delivery
            self._inbox.nudge(delivery)  # for a rank that waits at the end of training

    def _deliver(self, order: Order, generation: int) -> None:
        ending, rejoining = Action.EXIT in order.actions, Action.REJOIN in order.actions
        self._last_order = sys.maxsize if ending else order.number
        if Action.RESUME in order.actions:
            self._let_go_in = generation
        if rejoining and "rejoin" not in self._handlers:
            self._reply(Reply(order.number, Fault(0, "UsageError: it has no rejoin handler")))
            return
        stopping = Action.STOP in order.actions or bool(order.failure) or rejoining
        if rejoining:
            self._resumed_generation = generation
        elif stopping:
            self._stopped_generation, self.saving.due = sys.maxsize if ending else generation, None
            self.halting.on_order(order, self._standing.step)
        if ending or generation > self._newest_store.generation:
            self._newest_store._close()
            self._newest_store = Store(generation, self.store.host, self._link.send)
        delivery = Delivery.now(order, self._newest_store)
        if stopping:
            deadline = min(delivery.deadline, time.monotonic() + STOP_HANDLER_S)
            self._stopping = (order.number, deadline)
            try:
                self._handlers.call("stop", Context(self._standing.step, generation, deadline))
            except Exception as error:
                delivery = replace(delivery, stop_error=error)
                self._report_late_stop()
            self._stopping = None
        if ending:
            setting_up = self._ready is None and self._let_go_in is None
            self._preemption.on_job_ended(far_from_exit=setting_up and self._hello.incarnation is not None)
        elif order.signal:
            self._preemption.pass_on(order.signal)
        self._inbox.put(delivery, supersedes=stopping)

    def _answer_stop(self, delivery: Delivery, *, at_gate: bool = False) -> None:
        self._reply(self._duties.answer_stop(delivery, at_gate=at_gate, at_boundary=self._at_boundary))

    def _carry_out(self, delivery: Delivery) -> None:
        order, standing, inexact, checksums = delivery.order, self._standing, "", None
        self._activity.phase, self._activity.received = "a recovery", None
        try:
            if Action.RELOAD in order.actions and self.saving.background.publishing:
                self.saving.background.wait(order.timeout_s / 2)  # It may be the one to load.
            for action in order.actions:
                if delivery.store is not self._newest_store:
                    return  # A newer stop has made the rest pointless.
                if action is Action.REBUILD:
                    self.store = delivery.store
                took_state = not standing.intact
                inexact = self._duties.act(action, delivery) or inexact
                if action is Action.ROLLBACK and took_state:
                    checksums = self._duties.checksums(order.step, delivery)
        except Exception as error:
            self._reply(Reply(order.number, error=self._duties.describe(error)))
        else:
            self._reply(Reply(order.number, inexact=inexact, checksums=checksums, received=self._activity.received))

    def _rejoin(self, delivery: Delivery) -> bool:
        self.store = delivery.store
        try:
            self._handlers.call("rejoin", RebuildContext(*delivery.basics, delivery.store))
        except Exception as error:
            fault = self._duties.describe(error)
            if not (fault.kind is FaultKind.COMMUNICATION and self._inbox.wait(_REJOIN_PATIENCE_S)):
                self._reply(Reply(delivery.order.number, error=fault))
            return False
        if self._ready:
            self.declare(self._ready)
        return True

    def _resume(self, delivery: Delivery) -> bool:
        standing, order = self._standing, delivery.order
        generation = self._resumed_generation = delivery.store.generation
        standing.unproven, standing.checksum_every = generation > 0, order.checksum_every
        standing.checksum_until, standing.skip_at = order.checksum_until, order.step if order.skip else None
        standing.check_gradients = order.check_gradients
        self._ready, self._activity.phase, self._at_boundary = None, "training", False
        self._activity.resume()
        context = Context(standing.step, generation, delivery.deadline)
        try:
            self._duties.resume(context, anyway=self._link.welcome.replacement)
        except Exception as error:
            self.report(error)
            return False
        return True

    def _exit(self, delivery: Delivery) -> None:
        order = delivery.order
        try:
            self._handlers.call("exit", ExitContext(self._standing.step, *delivery.basics[1:], order.failure))
        finally:
            self.close()
        self._preemption.run_deferred()
        if order.failure and self._hello.incarnation is None:  # A launcher gives the reason once, for all ranks.
            if not order.signal:
                raise SystemExit(f"ttp: {order.failure}")
            print(f"ttp: {order.failure}", file=sys.stderr)
        raise SystemExit((REQUEUE_EXIT_CODE if order.signal else 1) if order.failure else 0)
