"""Hands the controller's orders from the link's thread to the training thread."""

import collections
import threading
import time
from dataclasses import dataclass

from ttp.core.messages import Order
from ttp.errors import ControllerLost
from ttp.processor.store import Store


@dataclass(frozen=True)
class Delivery:
    order: Order
    store: Store
    deadline: float
    stop_error: Exception | None = None

    @classmethod
    def now(cls, order: Order, store: Store) -> "Delivery":
        return cls(order, store, time.monotonic() + order.timeout_s)


class Inbox:
    def __init__(self) -> None:
        self._deliveries: collections.deque[Delivery] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False

    def put(self, delivery: Delivery, *, supersedes: bool) -> None:
        with self._changed:
            if supersedes:
                self._deliveries.clear()
            self._deliveries.append(delivery)
            self._changed.notify()

    def put_back(self, delivery: Delivery) -> None:
        with self._changed:
            if not any(newer.store is not delivery.store for newer in self._deliveries):
                self._deliveries.appendleft(delivery)

    def take(self) -> Delivery:
        with self._changed:
            self._changed.wait_for(lambda: self._deliveries or self._closed)
            if not self._deliveries:
                raise ControllerLost("the controller is gone, so this fault cannot be repaired. Start the job again.")
            return self._deliveries.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
