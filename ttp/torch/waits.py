"""Tells the processor which collectives a rank waits in, so that a hang can be traced to its culprit."""

from ttp.core.words import name_ranks
from ttp.processor import Processor
from ttp.processor.activity import Label
from ttp.torch.pending import Pending


class Waits:
    """Those of one communicator. `instance` tells apart groups of the same ranks."""

    def __init__(self, processor: Processor, ranks: tuple[int, ...], instance: int, limit_s: float) -> None:
        self.limit_s = limit_s
        self._activity, self._ranks = processor.activity, ranks
        everyone = len(ranks) == processor.world_size
        self._peers = () if everyone else ranks
        self._group = ("all ranks" if everyone else name_ranks(ranks)) + f", group {instance}" * (instance > 1)
        self._count = 0

    def collective(self, signature: str) -> Label:
        self._count += 1
        return signature, self._group, self._count, self.limit_s, self._peers

    def pairwise(self, operation: str, peer: int | None) -> Label:
        if peer is None:
            return self.plain(operation)
        return f"{operation} with rank {self._ranks[peer]}", self._group, 0, self.limit_s, (self._ranks[peer],)

    def plain(self, what: str) -> Label:
        return what, self._group, 0, self.limit_s, self._peers

    def follow(self, pending: Pending, label: Label) -> None:
        activity, serial = self._activity, self._activity.begin_wait(label)
        pending.then(lambda done: activity.end_wait(serial, failed=done.error is not None))
