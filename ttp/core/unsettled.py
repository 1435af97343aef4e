"""What a process has said that its controller may not have heard, and that it says again on a new stream.

Answers to orders are left out, as those orders are given again.
"""

from ttp.core.messages import (
    Action,
    Committed,
    Differing,
    Done,
    Entry,
    Fault,
    Goodbye,
    Inexact,
    Lookup,
    NodeReady,
    Order,
    Ready,
    StopRequest,
)

_LASTING = (Goodbye, StopRequest, Differing, NodeReady)
_OF_A_GENERATION = (Fault, Committed, Done, Inexact, Entry, Lookup)


class Unsettled:
    def __init__(self) -> None:
        self.urgent = False  # the job has been told to stop
        self._messages: dict[object, int] = {}  # with their generations
        self._generation = 0

    def on_sent(self, body: object, generation: int) -> None:
        if isinstance(body, (Ready, *_LASTING, *_OF_A_GENERATION)):
            self._messages[body] = generation
            self.urgent |= isinstance(body, StopRequest)

    def on_received(self, body: object, generation: int) -> None:
        if not isinstance(body, Order):
            return
        resuming = Action.RESUME in body.actions
        if resuming or generation > self._generation:
            self._generation = generation
            self._messages = {
                message: its
                for message, its in self._messages.items()
                if (not resuming if isinstance(message, Ready) else its >= generation or isinstance(message, _LASTING))
            }

    def messages(self) -> list[tuple[object, int]]:
        return list(self._messages.items())
