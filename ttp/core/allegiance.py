"""Which controller a rank or a launcher obeys."""

from enum import Enum, auto

from ttp.core.messages import Leaderless, Refusal, Welcome

_ANSWER_S = 1.5  # for a leader to answer a ping


class Verdict(Enum):
    IGNORE = auto()
    OBEY = auto()
    FOLLOW = auto()  # the sender is now the leader
    TURNED_AWAY = auto()  # before it had joined
    LEADER_GONE = auto()
    DOUBT = auto()  # another controller knows of no leader, so ask ours for a sign of life


class Allegiance:
    def __init__(self) -> None:
        self.leader: str | None = None  # its address
        self.term = self.incarnation = 0
        self.joined = False
        self._bound = False  # to a controller that only saves
        self._doubted_s: float | None = None  # since when the leader has been gone, or has not answered
        self._offers_s: dict[str, float] = {}
        self._put_off: set[str] = set()  # savers whose answer came before the leader was doubted

    def judge(self, sender: str, body: object, term: int, incarnation: int, now_s: float) -> Verdict:
        entitled = term >= self.term and not self._bound
        free = not self._bound or self.leader is None
        match body:
            case Welcome(saving=True) | Refusal(saving=True) if self._stays_with_leader(sender, body, now_s):
                self._put_off.add(sender)
                return Verdict.IGNORE
            case Welcome(saving=saving):
                if not (free if saving else entitled):
                    return Verdict.IGNORE
                self.leader, self.term, self.incarnation = sender, term, incarnation
                self.joined, self._bound = True, saving
                self._trust()
                return Verdict.FOLLOW
            case Leaderless() if sender == self.leader and self._bound:
                return Verdict.IGNORE  # A saver's call to those that have not come.
            case Leaderless() if sender == self.leader:
                self.lose_leader(now_s)
                return Verdict.LEADER_GONE
            case Leaderless() if self.joined and free:
                self._offers_s[sender], self._doubted_s = now_s, self._doubted_s or now_s
                return Verdict.DOUBT
            case Refusal() if not self.joined:
                return Verdict.TURNED_AWAY
            case Refusal() if entitled:
                return Verdict.OBEY
        if (sender, term, incarnation) != (self.leader, self.term, self.incarnation):
            return Verdict.IGNORE
        self._trust()
        return Verdict.OBEY

    def lose_leader(self, now_s: float) -> None:
        self.leader, self._doubted_s = None, self._doubted_s or now_s

    def pleads_with(self, sender: str, now_s: float, stuck_s: float, patience_s: float) -> bool:
        """Whether to ask this leaderless controller for a save. All that hear the same ones turn to the same one."""
        if sender in self._put_off:
            return self._doubted_for(_ANSWER_S / 2, now_s)
        first = min(address for address, offer_s in self._offers_s.items() if now_s - offer_s < 2 * _ANSWER_S)
        return sender == first and stuck_s >= patience_s and self._doubted_for(max(patience_s, _ANSWER_S), now_s)

    def _stays_with_leader(self, saver: str, body: object, now_s: float) -> bool:
        """A saver has no majority, so its word counts only when the leader has fallen silent."""
        final = isinstance(body, Refusal) and (saver == self.leader or not self.joined)
        return not (final or self._doubted_for(_ANSWER_S / 2, now_s))

    def _trust(self) -> None:
        self._doubted_s = None
        self._put_off.clear()

    def _doubted_for(self, seconds: float, now_s: float) -> bool:
        return self._doubted_s is not None and now_s - self._doubted_s >= seconds
