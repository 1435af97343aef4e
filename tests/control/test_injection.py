import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttp.errors import UsageError
from ttp.faults.failures import InjectedFault
from ttp.faults.injector import Injector
from ttp.faults.spec import FAILURES, POINTS, Moment, parse

MOMENT = Moment(step=50, epoch=2, time=30.0, rank=1, host="gpu-07.rack", user="ada", draw=lambda: 0.25)


@pytest.mark.parametrize(
    ("trigger", "holds"),
    [
        ("step=50", True),
        ("step = 5", False),
        ("step%25==0 AND epoch>=2", True),
        ("rank=0,1", True),
        ("rank!=0,1", False),
        ("time>29.5s", True),
        ("time<30", False),
        ("host=gpu-0*", True),
        ("user='bob',ada and host!=gpu-07.rack", False),
        ("probability=0.3", True),
        ("probability=1e-3", False),
        ("rank=1 or rank=2 and step=9", True),
        ("(rank=1 or rank=2) and step=9", False),
    ],
)
def test_triggers(trigger, holds):
    [injection] = parse(f"kill when {trigger}")
    assert injection.trigger(MOMENT) is holds


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("explode", r"a failure \(exit, kill, .* in place of 'explode'"),
        ("kill at lunch", r"a point \(epoch-start"),
        ("kill when", "a trigger .* at the end"),
        ("kill when step=-1", "a whole number for step"),
        ("kill when probability=2", "from 0 to 1"),
        ("kill when step%0=1", "a divisor"),
        ("kill when (step=1", "a bracket"),
        ("kill when time=3", r"a comparison \(<"),
        ("kill at forward at backward", "a clause"),
        ("kill when " + "(" * 500, "a trigger"),
        ("kill " * 5000, "Keep each to 4096"),
    ],
)
def test_a_bad_specification_says_what_it_needs(spec, message):
    with pytest.raises(UsageError, match=message):
        parse(spec)


WORDS = ["at", "when", "and", "or", "(", ")", "=", ">", "%", ",", ";", "step", "time", "host", "probability", "times"]


@given(st.lists(st.sampled_from([*FAILURES[:3], "slow", *POINTS[:3], *WORDS, "1", "0.5"]) | st.text(max_size=3)))
def test_any_text_is_read_or_refused(words):
    with contextlib.suppress(UsageError):
        for injection in parse(" ".join(["kill", *words])):
            assert injection.trigger(MOMENT) in (True, False)


def fired(directory, rank=0, steps=range(100), point="forward"):
    injector, found = Injector(rank, directory), []
    for step in steps:
        try:
            injector.reach(point, step)
        except InjectedFault:
            found.append(step)
    return found


def test_it_is_off_unless_asked_for_and_says_when_it_is_on(tmp_path, monkeypatch, capsys):
    assert (fired(tmp_path / "marks"), capsys.readouterr().err, (tmp_path / "marks").exists()) == ([], "", False)
    monkeypatch.setenv("TTP_INJECT", f"exception at any when step>=3 and host={socket.gethostname()} times 2")
    assert fired(tmp_path / "marks", point="repair") == [3, 4]
    assert "FAULT INJECTION IS ON: exception at any" in capsys.readouterr().err


def test_a_one_shot_fault_spares_the_replacement_but_not_another_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("TTP_INJECT", "exception when step=7")
    assert [fired(tmp_path), fired(tmp_path), fired(tmp_path, rank=1)] == [[7], [], [7]]


def test_chance_is_seeded_and_does_not_strike_a_repeated_step_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TTP_INJECT", "exception when probability=0.2 always seed=1")
    first = fired(tmp_path / "a")
    assert 5 < len(first) < 40
    assert (fired(tmp_path / "b"), fired(tmp_path / "a")) == (first, [])
    monkeypatch.setenv("TTP_INJECT", "exception when probability=0.2 always seed=2")
    assert fired(tmp_path / "c") != first
