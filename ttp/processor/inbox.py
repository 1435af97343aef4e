"""Hands the controller's orders from the link's thread to the training thread."""

import collections
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ttp.core.messages import Action, Order
from ttp.errors import ControllerLost
from ttp.processor.store import Store
from ttp.storage import checkpoints


@dataclass(frozen=True)
class Delivery:
    order: Order
    store: Store
    deadline: float
    stop_error: Exception | None = None

    @classmethod
    def now(cls, order: Order, store: Store) -> "Delivery":
        return cls(order, store, time.monotonic() + order.timeout_s)

    @property
    def basics(self) -> tuple[int, int, float]:
        """The first fields of any handler's context."""
        return self.order.step, self.store.generation, self.deadline

    @property
    def staging(self) -> Path:
        order = self.order
        return checkpoints.staging_path(Path(order.checkpoints), order.step, self.store.generation, order.attempt)

    @property
    def checkpoint(self) -> Path:
        return checkpoints.final_path(Path(self.order.checkpoints), self.order.step)


class Inbox:
    def __init__(self) -> None:
        self._deliveries: collections.deque[Delivery] = collections.deque()
        self._changed = threading.Condition()
        self.closed = False

    def put(self, delivery: Delivery, *, supersedes: bool) -> None:
        with self._changed:
            if supersedes:
                self._deliveries.clear()
            self._deliveries.append(delivery)
            self._changed.notify()

    def nudge(self, delivery: Delivery) -> None:
        """Takes the place of an earlier order of its kind, so that they do not pile up while the rank trains."""
        with self._changed:
            others = [each for each in self._deliveries if each.order.actions != delivery.order.actions]
            self._deliveries = collections.deque([*others, delivery])
            self._changed.notify()

    def put_back(self, delivery: Delivery) -> None:
        with self._changed:
            if not any(newer.store is not delivery.store for newer in self._deliveries):
                self._deliveries.appendleft(delivery)

    def wait(self, timeout_s: float) -> bool:
        """Whether there is a delivery to take."""
        with self._changed:
            self._changed.wait_for(lambda: self._deliveries or self.closed, timeout_s)
            return bool(self._deliveries)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def wait_while_halted(self, woken: Callable[[], object]) -> bool:
        """Whether there is an order that ends the halt."""

        def ordered() -> bool:
            return any(Action.SNAPSHOT not in each.order.actions for each in self._deliveries)

        with self._changed:
            self._changed.wait_for(lambda: woken() or ordered() or self.closed)
            return ordered()

    def take(self) -> Delivery:
        with self._changed:
            self._changed.wait_for(lambda: self._deliveries or self.closed)
            if not self._deliveries:
                raise ControllerLost("the controller is gone, so this fault cannot be repaired. Start the job again.")
            return self._deliveries.popleft()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()

    def reopen(self) -> None:
        self.closed = False
