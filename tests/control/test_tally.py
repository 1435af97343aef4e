"""Goodput, and the overview that the page and the metrics are made from."""

import dataclasses
import html
import re

import pytest
from cluster import Cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from large import large_overview

import ttp
from ttp.controller.metrics import Metrics, Reading
from ttp.core import ledger
from ttp.core.incident import IncidentReport
from ttp.core.overview import survey
from ttp.core.policy import Budget
from ttp.core.requests import PauseRequest
from ttp.core.tally import MAX_SAMPLES, Doing, Loss, Tally
from ttp.core.words import name_duration, name_size
from ttp.page import render
from ttp.storage import overviews
from ttp.storage.run_dir import RunDir


def report(**fields):
    return dataclasses.replace(IncidentReport(1, (1,), "", "retry", True, 0, 1, 1, {}), **fields)


def overview(cluster):
    return survey(cluster.job, cluster.reports, (), 1, 1.8e9)


def test_a_reload_loses_its_wait_its_recovery_and_every_step_that_is_done_again():
    tally = Tally()
    for step in range(51):
        tally.observe(2 * step, Doing.TRAINING, step, 0)
    tally.observe(130, Doing.RECOVERING, 50, 0)
    tally.observe(140, Doing.PROVING, 40, 0)
    reloaded = report(steps_redone=11, duration_s=12, undetected_s=30, phases_s={"reload": 10, "first step": 2})
    assert tally.settle(reloaded, 142).lost_s == 30 + 10 + 11 * 2
    assert tally.lost_s == {Loss.DETECTION: 30, Loss.RECOVERY: 10, Loss.REDONE: 22, Loss.SHRUNK: 0}
    assert tally.summary(142, 41).goodput == pytest.approx(80 / 142)


def test_a_frozen_rank_costs_its_silence_and_then_half_the_speed_and_a_pause_costs_nothing():
    cluster = Cluster(can_shrink=True, strategies=("shrink",), budget=Budget(3, 3600))
    cluster.wait(10)
    cluster.silent.add(2)
    cluster.wait(5)
    cluster.settle()
    cluster.wait(8)
    cluster.ask(PauseRequest())
    cluster.settle()
    cluster.wait(100)
    found = overview(cluster)
    assert (found.incidents[0].category, found.budget_left, found.ranks["paused"]) == ("frozen", 2, 3)
    assert (found.lost_s[Loss.DETECTION], found.lost_s[Loss.SHRUNK]) == (5, 8 / 2)
    assert (found.summary.elapsed_s, found.summary.paused_s) == (23, 100)
    state = cluster.job.state
    assert ledger.restore(ledger.changes(state, cluster.job.situation()))[0].tally == state.tally


EVENTS = st.tuples(st.floats(0, 1e4), st.sampled_from(Doing), st.integers(0, 50), st.floats(0, 1), st.floats(0, 1e5))


@settings(max_examples=60)
@given(st.lists(EVENTS, max_size=30))
def test_counters_never_fall_and_no_more_is_lost_than_has_passed(events):
    tally, now, before = Tally(), 0, [0] * 6
    for seconds, doing, step, missing, undetected in events:
        now += seconds
        tally.observe(now, doing, step, missing)
        if doing is Doing.PROVING:
            tally.settle(report(undetected_s=undetected, steps_redone=step), now)
        after = [tally.elapsed_s, tally.steps_run, *tally.lost_s.values()]
        assert all(new >= old for old, new in zip(before, after, strict=True))
        assert sum(tally.lost_s.values()) <= tally.elapsed_s + 1e-6
        before = after


def test_a_month_of_steps_keeps_a_bounded_and_even_history():
    tally = Tally()
    for step in range(30 * 1440):
        tally.observe(60 * step, Doing.TRAINING, step, 0)
    gaps = [later[0] - earlier[0] for earlier, later in zip(tally.samples, tally.samples[1:], strict=False)]
    assert MAX_SAMPLES / 2 <= len(tally.samples) <= MAX_SAMPLES
    assert (max(gaps) < 1.5 * min(gaps), tally.step_s) == (True, pytest.approx(60))


def test_the_number_of_series_does_not_depend_on_the_number_of_ranks():
    def series(size):
        text = Metrics().expose(Reading(large_overview(size, lost=[1]), 0, {}, "")).decode()
        return [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]

    assert series(4) == series(16_384)
    assert len(series(4)) < 450


@settings(max_examples=25)
@given(st.text(st.sampled_from("<>&\"'/{}% a\n\udcff"), max_size=20))
def test_what_ranks_say_stays_text_on_the_page(text):
    def page(text):
        found = large_overview(2, incidents=[report(cause=text, traceback=text, inexact=text, category=text)])
        spans = [dataclasses.replace(span, node=text, note=text) for span in found.spans]
        status = dataclasses.replace(found.status, detail=text)
        return render(dataclasses.replace(found, program=text, spans=spans, status=status), live=True).decode()

    hostile = page(f"x{text}")
    assert re.findall(r"<[^>]*>", hostile) == re.findall(r"<[^>]*>", page("x"))
    assert html.unescape(re.search("<pre>(.*)</pre>", hostile, re.DOTALL)[1]) == f"x{text}".replace("\udcff", "\\udcff")


def test_a_stored_overview_reads_back_and_a_damaged_or_newer_one_is_explained(tmp_path):
    run_dir, found = RunDir(tmp_path), large_overview(16, lost=[3], incidents=[report()])
    overviews.write(run_dir, found)
    assert overviews.read(run_dir) == found
    text = run_dir.overview.read_text()
    for changed, message in ((text[:-9], "damaged"), (text.replace('"format":1', '"format":2'), "newer ttp")):
        run_dir.overview.write_text(changed)
        with pytest.raises(ttp.UsageError, match=message):
            overviews.read(run_dir)


def test_durations_are_named_in_two_units_at_most():
    names = {0: "0 s", 0.0824: "82 ms", 0.9999: "1.0 s", 59.96: "1 min", 7500: "2 h 5 min", 3e6: "34 d 17 h"}
    assert {seconds: name_duration(seconds) for seconds in names} == names


def test_sizes_are_named_to_three_digits():
    names = {0: "0 B", 999: "999 B", 40_960: "41 kB", 999_700: "1 MB", 1.254e9: "1.25 GB"}
    assert {size: name_size(size) for size in names} == names
