"""Real SIGKILLs, against plain torchrun with default DDP. The rig trains 12 steps, with 5 to an epoch."""

import itertools
import json
import os
import random
import re
import signal
import subprocess
import time

import pytest
from processes import BIN, SCRIPTS, start_ttp, variants, wait_until

from ttp.faults.spec import parse

BEFORE_GATE = ["forward", "backward", "buckets", "gradients"]
AFTER_GATE = ["update", "updated", "end", "between"]


def test_a_run_with_no_fault_equals_plain_pytorch(rig):
    assert rig.run_exactly().incidents == []


@pytest.mark.parametrize(
    ("turn", "rank"), [*((n, n) for n in range(4)), *variants(*itertools.permutations(range(4), 2))]
)
def test_a_rank_is_killed_on_the_first_a_middle_and_the_last_step(rig, turn, rank):
    places = BEFORE_GATE[turn], AFTER_GATE[turn]
    faults = [f"kill:{rank}:{step}:{place}" for step in (0, 4 + rank, 11) for place in places]
    result = rig.run_exactly(*faults, env={"TTP_MAX_REPEATS": "9"})
    assert {(*incident["ranks"], incident["strategy"]) for incident in result.incidents} == {(rank, "replace")}
    assert rig.process_counts() == [7 if each == rank else 1 for each in range(4)]


def test_every_rank_is_killed_in_turn(rig):
    rig.run_exactly("kill:0:1:buckets", "kill:1:3:update", "kill:2:6:forward", "kill:3:9:end")
    assert rig.process_counts() == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("rank", "copy"), [(0, True), (3, False), *variants((1, True), (2, True), (3, True), (0, False))]
)
def test_a_kill_around_an_all_reduce_for_logging_tears_nobody_and_logs_no_false_loss(rig, rank, copy):
    options, limit = "--with logging --with no-dicts", "" if copy else "--copy-limit 0"
    places = {0: "logging", 3: "updated", 6: "logging", 8: "update", 11: "logging"}
    result = rig.run_exactly(
        *(f"kill:{rank}:{step}:{place}" for step, place in places.items()), options=options, limit=limit
    )
    assert rig.process_counts() == [6 if each == rank else 1 for each in range(4)]
    true = set(re.findall(r"logged (\d+) (\d+\.\d+)", (rig.reference(options) / "output").read_text()))
    logged = set(re.findall(r"logged (\d+) (\S+)", result.output))
    # With a copy, the step is repeated. Without one, the survivors finish it.
    assert (("3", "nan") in logged) != copy
    assert {(step, loss) for step, loss in logged if loss != "nan"} <= true


def test_three_ranks_are_killed_in_one_step(rig):
    result = rig.run_exactly("kill:0:6:gradients", "kill:1:6:gradients", "kill:3:6:gradients")
    assert [incident["ranks"] for incident in result.incidents] == [[0, 1, 3]]


@pytest.mark.parametrize("ranks", [2, *variants(5)])
def test_other_world_sizes(rig, ranks):
    rig.run_exactly("kill:0:3:backward", f"kill:{ranks - 1}:6:updated", "raise:1:9:forward", ranks=ranks)


def test_errors_are_repaired_in_the_same_processes(rig):
    faults = ["raise:0:0:buckets", "oom:1:2:forward", "lose:0:4:backward", "raise:2:6:update", "lose:3:9:updated"]
    result = rig.run_exactly(*faults)
    assert [incident["strategy"] for incident in result.incidents] == ["retry"] * 5
    assert rig.process_counts() == [1, 1, 1, 1]


def test_a_single_rank_retries(rig):
    rig.run_exactly("raise:0:3:backward", ranks=1)


def test_without_retry_an_error_replaces_the_process(rig):
    rig.run_exactly("raise:2:5:forward", flags=["--strategies=replace", "--spares=0"])
    assert rig.process_counts() == [1, 1, 2, 1]


@pytest.mark.parametrize("limit", [[], ["--copy-limit=0"]])
def test_kills_from_outside_at_any_instant(rig, tmp_path, limit):
    rng, options = random.Random(5), "--steps 60 --with logging --with no-dicts"
    (tmp_path / "hold").write_text("7")
    with start_ttp(tmp_path, SCRIPTS / "rig.py", tmp_path, *options.split(), *limit) as command:
        for number in range(1, 13):
            command.wait_for_output(f"logged {4 * number} ")
            os.kill(int((tmp_path / f"pids-{rng.randrange(4)}").read_text().split()[-1]), signal.SIGKILL)
            (tmp_path / "hold").write_text(str(4 * number + 7))
            command.wait_for_output(f"incident {number}:")
        (tmp_path / "hold").write_text("60")
        assert command.finish().code == 0
    assert rig.results() == rig.expected(options)


def test_a_simulated_schedule_of_faults_replays_on_a_real_job(rig, pool):
    classes = [{"effect": effect, "mtbf": 3} for effect in ("process", "error")]
    (rig.directory / "faults.json").write_text(json.dumps({"faults": classes, "rand_seed": 1}))
    flags = ["--ranks=4", "--days=0.00003", "--start-time=0", "--spares=0", "--runs=1", "--write-faults=schedule"]
    subprocess.run([BIN / "ttp", "simulate", "faults.json", *flags], cwd=rig.directory, check=True)
    schedule = (rig.directory / "schedule").read_text()
    assert sorted(each.failure for each in parse(schedule)) == ["kill", "uce-lost", "uce-lost"]
    rig.allow(5)  # or the job could end before the last fault is due
    running = pool.submit(rig.run_exactly, inject=schedule)
    wait_until((rig.directory / "held-5").exists, "step 5")
    due = time.time() + max(map(float, re.findall(r"time>([\d.]+)", schedule)))
    wait_until(lambda: time.time() > due, "the last fault's time")
    rig.allow(99)
    assert running.result().incidents and sum(rig.process_counts()) == 5
