"""Reads specifications such as "kill at backward when rank=1 and (step=50 or time>60)"."""

import fnmatch
import operator
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from ttp.errors import UsageError

FAILURES = (
    *("exit", "kill", "exception", "hang", "freeze", "oom", "slow", "communication", "nan", "bitflip"),
    *("uce-intact", "uce-lost", "uce-corrupted", "precision"),
)
STEP_POINTS = ("epoch-start", "epoch-end", "forward", "backward", "gradients", "update", "step-done")
RECOVERY_POINTS = ("stop", "rebuild", "repair", "reload", "rollback", "resume", "save", "rename")
POINTS = (*STEP_POINTS, *RECOVERY_POINTS, "set-up", "snapshot", "any")

_MAX_LENGTH = 4096
_MAX_DEPTH = 32
_TOKEN = re.compile(r"[<>!=]=|[()<>=,%]|[^\s()<>!=,%]+|!")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EXAMPLE = '"kill at backward when rank=1 and step=50"'


@dataclass(frozen=True)
class Moment:
    step: int
    epoch: int
    time: float  # seconds since the job was started
    rank: int
    host: str
    user: str
    draw: Callable[[], float]  # seeded


Trigger = Callable[[Moment], bool]


@dataclass(frozen=True)
class Injection:
    text: str
    failure: str
    point: str
    trigger: Trigger
    seconds: float  # for `slow`
    times: int | None  # on each rank; None for always
    seed: int
    by_chance: bool


def parse(specs: str) -> list[Injection]:
    """Several are separated by semicolons."""
    return [_Parser(" ".join(text.split())).injection() for text in specs.split(";") if text.strip()]


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > _MAX_LENGTH:
            raise UsageError(f"a fault specification has {len(text)} characters. Keep each to {_MAX_LENGTH}.")
        self._text = text
        self._tokens: deque[str] = deque(_TOKEN.findall(text))
        self._by_chance = False

    def injection(self) -> Injection:
        failure = self._one_of("a failure", FAILURES)
        seconds, point, seed = 1.0, "forward", 0
        times: int | None = 1
        trigger: Trigger = lambda moment: True  # noqa: E731
        if failure == "slow" and self._accept("("):
            seconds = self._number("seconds", most=10**6)
            self._one_of("a bracket", (")",))
        seen = set()
        while self._tokens:
            word = self._one_of(
                "a clause", tuple(w for w in ("at", "when", "times", "always", "seed") if w not in seen)
            )
            seen.add(word)
            if word == "at":
                point = self._one_of("a point", POINTS)
            elif word == "when":
                trigger = self._any_of(0)
            elif word == "always":
                times = None
            else:
                self._accept("=")
                number = self._count(word, least=word == "times")
                times, seed = (number, seed) if word == "times" else (times, number)
        return Injection(self._text, failure, point, trigger, seconds, times, seed, self._by_chance)

    def _any_of(self, depth: int) -> Trigger:
        alternatives = [[self._condition(depth)]]
        while (word := self._accept("and") or self._accept("or")) is not None:
            if word == "or":
                alternatives.append([])
            alternatives[-1].append(self._condition(depth))
        return lambda moment: any(all(holds(moment) for holds in conditions) for conditions in alternatives)

    def _condition(self, depth: int) -> Trigger:
        if depth < _MAX_DEPTH and self._accept("("):
            inner = self._any_of(depth + 1)
            self._one_of("a bracket", (")",))
            return inner
        name = self._one_of("a trigger", ("step", "epoch", "rank", "time", "probability", "host", "user"))
        if name == "probability":
            self._one_of("an equals sign", ("=",))
            chance, self._by_chance = self._number("a probability from 0 to 1", most=1), True
            return lambda moment: moment.draw() < chance
        if name in ("host", "user"):
            wanted = self._one_of("a comparison", ("=", "==", "!=")) != "!="
            patterns = self._list(lambda: self._take(f"a {name} name").strip("\"'"))
            return lambda moment: any(fnmatch.fnmatch(getattr(moment, name), each) for each in patterns) == wanted
        if name == "time":
            compare = _COMPARISONS[self._one_of("a comparison", tuple(_COMPARISONS))]
            seconds = self._number("seconds", most=10**9)
            return lambda moment: compare(moment.time, seconds)
        modulus = self._count("a divisor", least=1) if self._accept("%") else None
        sign = self._one_of("a comparison", ("=", "==", "!=", *_COMPARISONS))

        def value(moment: Moment) -> int:
            return int(getattr(moment, name) % modulus if modulus else getattr(moment, name))

        if sign in _COMPARISONS:
            bound = self._count(name)
            return lambda moment: _COMPARISONS[sign](value(moment), bound)
        numbers = self._list(lambda: str(self._count(name)))
        return lambda moment: (str(value(moment)) in numbers) == (sign != "!=")

    def _list(self, item: Callable[[], str]) -> list[str]:
        items = [item()]
        while self._accept(","):
            items.append(item())
        return items

    def _count(self, what: str, least: int = 0) -> int:
        token = self._take(f"a whole number for {what}")
        if not re.fullmatch(r"[0-9]{1,15}", token) or int(token) < least:
            self._refuse(f"a whole number for {what}", token)
        return int(token)

    def _number(self, what: str, most: float) -> float:
        token = self._take(what)
        if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e-?[0-9]+)?s?", token) or float(token.rstrip("s")) > most:
            self._refuse(what, token)
        return float(token.rstrip("s"))

    def _one_of(self, what: str, words: tuple[str, ...]) -> str:
        expected = f"{what} ({', '.join(words)})"
        token = self._take(expected)
        if (word := token.lower().replace("_", "-")) not in words:
            self._refuse(expected, token)
        return word

    def _accept(self, word: str) -> str | None:
        return self._tokens.popleft().lower() if self._tokens and self._tokens[0].lower() == word else None

    def _take(self, expected: str) -> str:
        if not self._tokens:
            self._refuse(expected, "")
        return self._tokens.popleft()

    def _refuse(self, expected: str, found: str) -> NoReturn:
        place = f"in place of {found!r}" if found else "at the end"
        raise UsageError(
            f"cannot read the fault {self._text!r}: it needs {expected} {place}. Write it like {_EXAMPLE}."
        )
