"""How controllers agree on a leader and on the ledger.

It is Raft with one value in place of a log: soundings come before a vote, voters change by joint consensus, and the
first of the voters wins a tie. A controller that restarts has a new name, so no vote needs to be stored.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ttp.core.messages import Entry, Note, NoteKind, Stamp
from ttp.core.store_limits import in_parts

BEAT_S = 0.25
MAX_BACKUPS = 6
_LEASE = 0.6  # of the silence timeout, so that a leader that is cut off steps down before it blames any rank
_TURN_S = 0.1  # between the candidates, so that they seldom split the vote


def address_of(controller: str) -> str:
    return controller.rpartition("/")[0]


def has_majority(voters: Sequence[str], side: Collection[str]) -> bool:
    votes = 2 * sum(voter in side for voter in voters)
    return votes > len(voters) or (votes == len(voters) and (not voters or voters[0] in side))


@dataclass(frozen=True)
class Tell:
    address: str
    note: Note


@dataclass
class _Follower:
    heard_s: float
    sent: Stamp | None  # None if it needs the whole ledger
    held: int = 0  # the index that it has confirmed, in this term
    resent_s: float = -math.inf


class Council:
    def __init__(self, me: str, silence_s: float) -> None:
        self.me, self.silence_s = me, silence_s
        self.run = ""
        self.term = 0
        self.leader = ""
        self.knows_of_leader = False
        self.warned_s = -math.inf  # when another last said that the job goes on
        self.entries: dict[str, bytes] = {}
        self.stamp = Stamp()
        self.voters: tuple[str, ...] = ()
        self.outgoing: tuple[str, ...] = ()
        self.committed = 0  # while it leads
        self.written_s = self.led_s = 0.0  # when the ledger last changed, and when it last had a leader
        self.leaderless_s = 0.0  # before it began to lead
        self.contacts: set[str] = set()  # addresses at which to volunteer
        self.volunteers: dict[str, float] = {}  # when each was last heard
        self.outbox: list[Tell] = []
        self.now_s = self.deadline_s = 0.0
        self._voted_for = ""
        self._backers: set[str] = set()
        self._asking: NoteKind | None = None
        self._followers: dict[str, _Follower] = {}
        self._indices: dict[str, int] = {}  # of each key's last change in this term, oldest first
        self._base = Stamp()  # at the start of this term
        self._voters_index = 0
        self._parts: list[Note] = []

    @property
    def leading(self) -> bool:
        return self.leader == self.me

    @property
    def is_voter(self) -> bool:
        return self.me in self.voters or self.me in self.outgoing

    @property
    def needs_nobody(self) -> bool:
        return bool(self.voters) and self._carries({self.me})

    @property
    def voters_agreed(self) -> bool:
        return not self.outgoing and self.committed >= self._voters_index

    def found(self, run: str) -> None:
        self.run, self.voters, self.outgoing, self.term = run, (self.me,), (), 1
        self.entries, self.stamp = {}, Stamp()
        self._lead()

    def adopt(self, note: Note) -> None:
        """Takes on an update that follows from what it holds."""
        if note.since is None:
            self.entries = {}
        self.entries.update((entry.key, entry.value) for entry in note.entries)
        if note.entries:
            self.written_s = self.now_s
        self.run, self.term, self.stamp = note.run, note.term, note.stamp
        self.voters, self.outgoing, self.silence_s = note.voters, note.outgoing, note.silence_s

    def succeed(self, dead: str) -> None:
        """Takes the place of a leader whose journal it has adopted, if no other could have been chosen without it."""
        if self._carries({dead}):
            self.voters, self.outgoing, self.deadline_s = (self.me,), (), 0

    def write(self, entries: Mapping[str, bytes]) -> int:
        """Returns the index that `committed` will reach when a majority holds them."""
        self.stamp = Stamp(self.term, self.stamp.index + 1)
        self.entries.update(entries)
        self.written_s = self.now_s if entries else self.written_s
        for key in entries:
            self._indices.pop(key, None)
            self._indices[key] = self.stamp.index
        for name in self._followers:
            self._update(name)
        self._count()
        return self.stamp.index

    def update_since(self, since: Stamp | None) -> Note:
        keys: Iterator[str] = iter(self.entries)
        if since and (since == self._base or since.term == self.term):
            start = since.index
            keys = itertools.takewhile(lambda key: self._indices[key] > start, reversed(self._indices))
        else:
            since = None
        entries = tuple(Entry(key, self.entries[key]) for key in keys)
        note = replace(self._note(NoteKind.UPDATE), since=since, entries=entries, silence_s=self.silence_s)
        return replace(note, voters=self.voters, outgoing=self.outgoing)

    def appoint(self, backups: Sequence[str], *, retiring: bool) -> None:
        """Moves one step towards having these backups. Each gets the ledger before it gets a vote."""
        for name in backups:
            if name not in self._followers:
                self._followers[name] = _Follower(self.now_s, None)
                self._update(name)
        if self.committed < self._voters_index:
            return
        if self.outgoing:
            self._change_voters(self.voters, ())
            return
        if self.me not in self.voters:
            self._tell_all(NoteKind.RESIGNATION)
            self._step_down()
            self.voters = ()
            return
        for name in sorted(self._followers.keys() - {*backups, *self.voters}):
            del self._followers[name]
            self._tell(name, NoteKind.DISMISSAL)
        able = [name for name in backups if self._followers[name].held and self.hears(name)]
        if len(able) < len(backups):  # One that still does its work stays until its successor can.
            able += [name for name in self.voters if name not in (self.me, *backups) and self.hears(name)]
        wanted = (*[self.me] * (not retiring or not able), *able)
        if (wanted[0], set(wanted)) != (self.voters[0], set(self.voters)):
            self._change_voters(wanted, self.voters)

    def adjourn(self) -> None:
        self._tell_all(NoteKind.ADJOURNMENT)

    def warn_off(self, name: str) -> None:
        """It might start the job from a checkpoint, while the ranks here hold newer state."""
        self._tell(name, NoteKind.HELD)

    def hears(self, name: str) -> bool:
        """Also true of one that it has had no reason to hear from."""
        return name not in self._followers or self.now_s - self._followers[name].heard_s < self._lease_s

    def on_gone(self, name: str) -> None:
        """Its stream has ended, so it has most likely died."""
        self.volunteers.pop(name, None)
        if name in self._followers:  # It has a moment to open another, as the lease may hang on it.
            follower = self._followers[name]
            follower.heard_s = min(follower.heard_s, self.now_s - self._lease_s + 2 * BEAT_S)
        elif name == self.leader:
            self._lose_leader()

    def on_tick(self) -> None:
        if self.now_s < self.deadline_s:
            return
        self.deadline_s = self.now_s + BEAT_S
        if self.leading and self._carries({self.me, *filter(self.hears, self._followers)}):
            self.led_s = self.now_s
            for name in self._followers:
                self._update(name)
        elif self.leading:
            self._step_down()
        elif self.leader:
            if self.now_s - self.led_s >= self._lease_s:
                self._lose_leader()
        elif self.is_voter:
            self.deadline_s += self._turn_s / 4
            self._ask(NoteKind.SOUNDING)
        else:
            for address in sorted(self.contacts - {address_of(self.me)}):
                self.outbox.append(Tell(address, self._note(NoteKind.VOLUNTEER)))

    def on_note(self, note: Note) -> None:
        kind, sender = note.kind, note.sender
        if sender == self.me or (note.run and self.run and note.run != self.run):
            return
        if kind is NoteKind.VOLUNTEER and self.leading:
            self.volunteers[sender] = self.now_s
            self._tell(sender, NoteKind.LED)
        elif kind is NoteKind.SOUNDING and self.leading and sender not in self._followers:
            self._tell(sender, NoteKind.DISMISSAL)
        elif kind in (NoteKind.VOLUNTEER, NoteKind.SOUNDING) and self.leader:
            self._tell(sender, NoteKind.LED)
        elif kind is NoteKind.HELD:
            self.warned_s = self.now_s
        elif kind is NoteKind.LED:
            self.contacts.add(address_of(note.leader))
            self.knows_of_leader, self.warned_s = True, self.now_s
            if not self.leader and self.is_voter and note.leader != sender:
                self._tell(note.leader, NoteKind.SOUNDING)
        elif kind is not NoteKind.VOLUNTEER:
            self._on_business(note)

    def _on_business(self, note: Note) -> None:
        kind, sender = note.kind, note.sender
        if note.term > self.term and (self.run or kind is NoteKind.UPDATE):
            self._step_down()
            self.term, self._voted_for = note.term, ""
        worthy = (note.stamp.term, note.stamp.index) >= (self.stamp.term, self.stamp.index)
        if note.term < self.term:
            if kind in (NoteKind.UPDATE, NoteKind.SOUNDING, NoteKind.CANVASS):
                self._tell(sender, NoteKind.GAP)  # for its term
        elif kind is NoteKind.SOUNDING and worthy:
            self._tell(sender, NoteKind.SUPPORT)
        elif kind is NoteKind.CANVASS and worthy and self.run and self._voted_for in ("", sender):
            self._voted_for, self.deadline_s = sender, self.now_s + BEAT_S
            self._tell(sender, NoteKind.VOTE)
        elif (self._asking, kind) in ((NoteKind.SOUNDING, NoteKind.SUPPORT), (NoteKind.CANVASS, NoteKind.VOTE)):
            self._backers.add(sender)
            self._tally()
        elif kind is NoteKind.UPDATE:
            self._on_update(note)
        elif kind in (NoteKind.ACK, NoteKind.GAP) and sender in self._followers:
            self._on_answer(note, self._followers[sender])
        elif kind is NoteKind.RESIGNATION:
            self.on_gone(sender)
        elif kind is NoteKind.DISMISSAL and worthy and not self.leading:
            # It keeps its stamp and its term, so that it never backs a ledger older than one that it has confirmed.
            self.contacts.add(address_of(sender))
            self.voters, self.outgoing, self.leader, self._asking = (), (), "", None

    def _on_update(self, note: Note) -> None:
        self.leader, self.led_s, self._asking, self.knows_of_leader = note.sender, self.now_s, None, True
        self.contacts = {address_of(name) for name in (note.sender, *note.voters)}
        self._parts = [*self._parts, note] if note.part else [note]
        first = self._parts[0]
        whole = len(self._parts) == note.part + 1 and (first.stamp, first.since) == (note.stamp, note.since)
        known = self.stamp.term == note.term and self.stamp.index + bool(self.voters) > note.stamp.index
        follows = note.since in (None, self.stamp) and (note.since is None or bool(self.voters))
        if whole and follows and not known and not note.more:
            self.adopt(replace(note, entries=tuple(entry for part in self._parts for entry in part.entries)))
        if not note.more:
            self._parts = []
        self._tell(note.sender, NoteKind.ACK if known or (whole and follows) else NoteKind.GAP)

    def _on_answer(self, note: Note, follower: _Follower) -> None:
        follower.heard_s = self.now_s
        if note.kind is NoteKind.GAP and self.now_s - follower.resent_s > 2 * BEAT_S:
            follower.sent = note.stamp if note.voters else None
            follower.resent_s = self.now_s
            self._update(note.sender)
        elif note.kind is NoteKind.ACK and note.stamp.term == self.term:
            follower.held = max(follower.held, note.stamp.index)
            self._count()

    @property
    def _lease_s(self) -> float:
        return _LEASE * self.silence_s

    @property
    def _turn_s(self) -> float:
        others = [name for name in self.voters if name != self.leader]
        return _TURN_S * (others.index(self.me) if self.me in others else len(others))

    def _carries(self, side: Collection[str]) -> bool:
        return has_majority(self.voters, side) and has_majority(self.outgoing, side)

    def _lose_leader(self) -> None:
        self.deadline_s, self.leader = self.now_s + _TURN_S / 4 + self._turn_s, ""

    def _step_down(self) -> None:
        self.leader, self._asking, self._followers = "", None, {}

    def _ask(self, kind: NoteKind) -> None:
        self._asking, self._backers = kind, {self.me}
        self._tell_all(kind)
        self._tally()

    def _tally(self) -> None:
        if not self._carries(self._backers):
            return
        if self._asking is NoteKind.SOUNDING:
            self.term, self._voted_for = self.term + 1, self.me
            self._ask(NoteKind.CANVASS)
        else:
            self._lead()

    def _lead(self) -> None:
        self.leaderless_s = self.now_s - self.led_s
        self.leader, self.led_s, self._asking = self.me, self.now_s, None
        self._base, self._indices, self.committed = self.stamp, {}, 0
        others = sorted({*self.voters, *self.outgoing} - {self.me})
        self._followers = {name: _Follower(self.now_s, self._base) for name in others}
        self._voters_index = self.write({})

    def _change_voters(self, voters: tuple[str, ...], outgoing: tuple[str, ...]) -> None:
        self.voters, self.outgoing = voters, outgoing
        self._voters_index = self.write({})

    def _count(self) -> None:
        held = {name: follower.held for name, follower in self._followers.items()} | {self.me: self.stamp.index}
        for index in sorted(set(held.values())):
            if index > self.committed and self._carries({name for name, own in held.items() if own >= index}):
                self.committed = index

    def _update(self, name: str) -> None:
        follower = self._followers[name]
        note, follower.sent = self.update_since(follower.sent), self.stamp
        parts = in_parts(note.entries)
        for number, part in enumerate(parts):
            piece = replace(note, entries=part, part=number, more=number + 1 < len(parts))
            self.outbox.append(Tell(address_of(name), piece))

    def _note(self, kind: NoteKind) -> Note:
        return Note(kind, self.me, self.run, self.term, self.stamp, self.leader, voters=self.voters)

    def _tell(self, name: str, kind: NoteKind) -> None:
        self.outbox.append(Tell(address_of(name), self._note(kind)))

    def _tell_all(self, kind: NoteKind) -> None:
        for name in sorted({*self.voters, *self.outgoing} - {self.me}):
            self._tell(name, kind)
