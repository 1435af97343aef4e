"""`ttp simulate` as a user meets it."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest
from asking import DATA, needs_data, report, saved, simulate
from processes import ROOT

from ttp.faults.spec import parse

QUICK = ("--ranks=512", "--mtbf=6h", "--days=4", "--runs=2")
FIXED = ("--spares=2", "--checkpoint-every=10m")


def test_the_common_question_gets_a_comparison_two_sweeps_and_a_plot(tmp_path):
    file = saved(tmp_path, {"faults": [{"name": "[red]$\\bad$", "mtbf": 1}, {"mtbf": 9, "effect": "corruption"}]})
    result = simulate(file, *QUICK, "--plot", tmp_path / "plot.svg")
    for text in ("This is a simulation", "[red]$\\bad$ (node) every", "by spare nodes", "by checkpoint interval"):
        assert text in result.stdout
    assert re.search(r"Goodput( +\d+\.\d\d% \+/- \d+\.\d\d){5}", result.stdout)
    assert re.search(r"Recommended: ttp, \d spare nodes, and a checkpoint every", result.stdout)
    assert ElementTree.parse(tmp_path / "plot.svg") and "This is a simulation" in (tmp_path / "plot.svg").read_text()


def test_the_recommendation_is_the_sweeps_best_and_each_policy_adds_up():
    data = report(*QUICK)
    assert data == report(*QUICK) and "simulation" in data["notice"] and data["assumptions"]
    sweep = {row["spares"]: row["goodput_with_spares"] for row in data["spares_sweep"] if row["policy"] == "ttp"}
    assert 0 < data["recommended"]["spares"] == max(sweep, key=sweep.get)
    assert all(row["goodput"] + sum(row["lost"].values()) == pytest.approx(1) for row in data["policies"])
    restart, ttp, *_, save_only = data["policies"]
    assert restart["goodput"] < ttp["goodput"] > save_only["goodput"] and ttp["restarts"] < save_only["restarts"]


@pytest.mark.thorough
def test_the_sweep_narrows_in_on_a_few_spares_though_a_burst_takes_many(tmp_path):
    faults = [{"mtbf": "6h", "repair": "4h"}, {"scope": "rack", "mtbf": "2d", "repair": "1m"}]
    flags = (saved(tmp_path, {"nodes_per_rack": 32, "faults": faults}), "--ranks=2048", "--days=5", "--runs=1")
    flags += ("--checkpoint-every=10m", "--strategies=retry,replace")
    data = report(*flags)
    scores = {n: report(*flags, f"--spares={n}")["policies"][1]["goodput_with_spares"] for n in range(7)}
    assert data["spares_sweep"][-1]["spares"] > 30 and data["recommended"]["spares"] == max(scores, key=scores.get)


def test_spares_are_recommended_to_meet_deadlines(tmp_path):
    kind = {"duration": "12h", "tasks": [{"count": 8}], "reservation": 1, "deadline_factor": 3}
    workload = {"job_classes": [kind], "time_distribution": [{"time": 0, "weight": 1}, {"time": "4d", "weight": 0}]}
    file = {"num_nodes": 5, "num_jobs": 35, "workloads": [workload], "faults": [{"node_mtbf": "3d", "repair": "2d"}]}
    data = report(saved(tmp_path, file), "--runs=2", "--checkpoint-every=30m", "--strategies=retry,replace,reload")
    none, *others = (row for row in data["spares_sweep"] if row["policy"] != "checkpoint-restart")
    assert none["goodput_with_spares"] > max(row["goodput_with_spares"] for row in others)
    assert data["policies"][1]["deadlines_met"] > 1.2 * none["deadlines_met"]


def test_checkpoint_restart_gets_its_best_interval_and_an_interval_in_steps_is_each_jobs_own(tmp_path):
    file = saved(tmp_path, {"faults": [{"effect": "process", "mtbf": "1h"}]})
    restart, ttp, *_ = report(file, "--ranks=8", "--days=10", "--runs=1", "--spares=0", "--checkpoint-every=100")[
        "policies"
    ]
    assert 80 < restart["checkpoint_s"] < 175  # Young's is 120 s, and the ends of the range are half and twice that.
    assert ttp["checkpoint_s"] == 500 and ttp["lost"]["checkpoints"] == pytest.approx(2 / 505.5, rel=0.02)


def test_ttp_is_not_recommended_where_it_costs_more_than_it_saves():
    assert report("--ranks=8", "--days=30", "--overhead=0.05", *FIXED)["recommended"]["policy"] == "checkpoint-restart"


def test_the_jobs_and_the_faults_can_be_written_out(tmp_path):
    jobs, faults = tmp_path / "jobs", tmp_path / "faults"
    flags = ("--ranks=16", "--mtbf=1h", "--days=1", "--runs=1", "--spares=0", "--strategies=retry,replace")
    data = report(*flags, "--write-jobs", jobs, "--write-faults", faults)
    assert [row["policy"] for row in data["policies"]] == ["checkpoint-restart", "ttp retry,replace,save"]
    assert json.loads(jobs.read_text())["nodes"] == 2
    report(*flags, "--start-time=100000", "--write-faults", jobs)
    assert min(map(float, re.findall(r"time>([0-9.]+)", jobs.read_text()))) > 100000
    assert len(parse(faults.read_text())) > 10 and "kill when rank=8,9,10,11,12,13,14,15 and" in faults.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --ranks"),
        ("--ranks 8 --mtbf often", r"--mtbf \('often'\) is not valid"),
        ("--ranks 8 --mtbf 0", "above 0"),
        ("--ranks 8 --days nan", "--days"),
        ("--ranks 8 --state-size 5", "--state-size .* with its unit"),
        ("--ranks 8 --layout tp=3", "a multiple of 3"),
        ("--ranks 8 --strategies pray", "Choose one or more"),
        ("--ranks 8 --checkpoint-every often", "a number of steps"),
        ("--ranks 8 --mtbf 1s", "fewer --days"),
        ("--ranks 8 --plot plot.doc", "ends in .png"),
        ("--ranks 8 --write-jobs nowhere/jobs", "no directory"),
        ("--trace faults.csv --mtbf 3h", "Drop --mtbf"),
        ("--trace faults.csv", "cannot read faults.csv"),
        ("--calibrate . --write-faults incidents.jsonl", "written over"),
        ("--ranks 64 --layout tp=8,tp=8", "give ddp"),
        ("jobs.json --write-jobs jobs.json", "written over"),
    ],
)
def test_a_wrong_flag_is_refused_with_a_remedy(flags, message):
    result = simulate(*shlex.split(flags))
    assert result.exit_code == 2 and re.search(message, result.stderr)


def test_the_manuals_file_runs(tmp_path):
    [text] = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "simulator.md").read_text(), re.DOTALL)
    data = report(saved(tmp_path, text.encode()), *FIXED, "--runs=2", "--strategies=retry,replace")
    assert data["deadlines"] > 0 and all(row["jobs_finished"] == data["jobs"] for row in data["policies"])


@needs_data
@pytest.mark.parametrize("trace", ["infinitehbd/fault_trace.json", "bamboo/p3-trace.csv", "bamboo/g4dn-trace.csv"])
def test_the_published_traces_replay(trace):
    restart, ttp, *_ = report("--trace", DATA / trace, *FIXED, "--strategies=retry,replace,shrink,reload")["policies"]
    assert ttp["faults"] > 10 and ttp["goodput"] > restart["goodput"] and ttp["margin"] > 0
