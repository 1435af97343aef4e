"""A rank's part in a halt at a step boundary."""

import threading
from collections.abc import Callable

from ttp.core.messages import Action, Order, Reply


class Halting:
    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send = send
        self._lock = threading.Lock()  # so that the boundary which the link's thread names is not being passed
        self._passed = -1
        self._limit: int | None = None
        self._unanswered: Order | None = None

    def on_order(self, order: Order, step: int) -> None:
        """On the link's thread."""
        with self._lock:
            self._limit, self._unanswered = None, None
            if Action.HOLD in order.actions:
                self._limit = max(self._passed + 1, step)
                self._send(Reply(order.number, boundary=self._limit))
            elif Action.HALT in order.actions:
                self._limit, self._unanswered = order.step, order

    def start_again(self) -> None:
        self._passed = -1

    def try_to_pass(self, step: int) -> bool:
        with self._lock:
            if not self.holds(step):
                self._passed = step
            return self._passed == step and not self.holds(step)

    def holds(self, step: int) -> bool:
        return (limit := self._limit) is not None and step >= limit

    def agreed(self, step: int) -> Order | None:
        """The order to halt here, until it is answered."""
        order = self._unanswered
        return order if order and step >= order.step else None

    def answer(self, order: Order, step: int) -> None:
        with self._lock:
            if self._unanswered is order:
                self._unanswered = None
                self._send(Reply(order.number, boundary=step))
