"""Each parallel layout against plain PyTorch, bit for bit. The script trains 14 steps, with 4 to an epoch."""

import re
import shutil
from pathlib import Path

import pytest
from processes import variants, wait_for_detail

KILLS = [(1, 0, "backward"), (0, 2, "forward"), (3, 4, "gradients"), (2, 6, "update"), (1, 8, "step-done")]
KILLED = [[rank] for rank, _, _ in KILLS]
NO_COPY = "--copy-limit=0"  # as for a large model


def kills(*cases):
    return ";".join(f"kill at {point} when rank={rank} and step={step}" for rank, step, point in cases)


def story(result):
    return [(each["strategy"], each["ranks"]) for each in result.incidents]


@pytest.mark.parametrize(
    ("layout", "holders"),
    [
        *(("hsdp", [1, 3]), ("pp", [2, 3]), ("ep", [0, 2]), ("zero-2", [0, 2])),
        *variants(("tp", [0, 2]), ("tp-by-hand", [1, 3]), ("pp-interleaved", [0, 1])),
    ],
)
def test_a_lost_rank_draws_on_its_replicas_and_a_lost_shard_comes_from_a_checkpoint(sharded, layout, holders):
    result = sharded.run_exactly(
        f"{holders[0]},{holders[1]}:13:saved",
        options=f"--layout={layout}",
        limit=NO_COPY,
        inject=kills(*KILLS),
        flags=["--checkpoint-every=12"],
        redone=2,
    )
    assert story(result) == [*(("replace", ranks) for ranks in KILLED), ("reload", holders)]
    assert all(each["steps_redone"] <= 1 for each in result.incidents[:-1]) and result.incidents[-1]["step"] == 12
    assert sharded.process_counts() == [2 + (rank == 1) + (rank in holders) for rank in range(4)]
    assert re.search("protecting model, .*scheduler: each shard is on at least 2 ranks.* any 1 can", result.output)


@pytest.mark.parametrize("layout", ["fsdp", "zero", *variants("tp-fsdp", "pp-fsdp")])
def test_state_with_no_replica_comes_back_from_a_snapshot_though_all_ranks_are_lost(sharded, layout):
    result = sharded.run_exactly(
        "0,1,2,3:11:gradients", options=f"--layout={layout}", limit=NO_COPY, inject=kills(*KILLS), redone=12
    )
    assert story(result) == [("reload", ranks) for ranks in (*KILLED, [0, 1, 2, 3])]
    assert sharded.process_counts() == [3, 4, 3, 3]
    assert re.search(r"no replica; snapshots cover the loss of any ranks, in [\d.]+ kB of host memory", result.output)


@pytest.mark.parametrize(
    ("layout", "limit", "strategy"),
    [
        ("zero-2", NO_COPY, "replace"),
        *variants(("zero-2", "", "replace"), ("zero", f"{NO_COPY} --snapshot-every=1", "reload")),
    ],
)
def test_a_kill_in_zeros_exchange_of_updated_parameters(sharded, layout, limit, strategy):
    faults = "1:0:exchange", "2:3:exchange", "3:6:exchange", "0:9:exchange"
    result = sharded.run_exactly(*faults, options=f"--layout={layout}", limit=limit, redone=2)
    assert story(result) == [(strategy, [rank]) for rank in (1, 2, 3, 0)]
    assert "NaN" not in result.output


def test_a_kill_halfway_through_a_snapshot_while_a_checkpoint_is_written_slowly(sharded):
    """Field case 22."""
    segments = set(Path("/dev/shm").iterdir())
    result = sharded.run_exactly(
        options="--layout=fsdp",
        limit="--snapshot-every=1",
        inject="slow(3) at save when step=4; kill at snapshot when rank=2 and step=5",
        flags=["--checkpoint-every=4"],
        redone=2,
    )
    assert [(each["strategy"], each["step"]) for each in result.incidents] == [("reload", 4)]
    assert result.checkpoints[-1] == "step-000000014"
    assert not [path for path in set(Path("/dev/shm").iterdir()) - segments if "ttp" in path.name]
    assert not list(result.run_dir.glob("checkpoints/.*partial*"))


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["tp", "ep"])
def test_compiled_autocast_and_recomputed_blocks_with_functional_collectives(sharded, layout):
    features = "".join(f" --with={each}" for each in ("compile", "autocast", "recompute", "logging"))
    options = f"--layout={layout} --steps=4 --accumulate=2{features}"
    result = sharded.run_exactly("2:3:updated", options=options, inject=kills((1, 1, "backward")), redone=2)
    assert [each["ranks"] for each in result.incidents] == [[1], [2]]


@pytest.mark.thorough
def test_a_large_state_comes_from_several_donors_at_once(sharded):
    result = sharded.run_exactly(options="--layout=ddp --width=896 --steps=3", inject=kills((0, 1, "backward")))
    assert result.incidents[0]["route"].startswith("from 3 ranks on ")


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["tp-fsdp", "fsdp --with=broadcast"])
def test_weights_that_set_up_hands_out_need_no_record(sharded, layout):
    options = f"--layout={layout} --width=896 --steps=2"
    result = sharded.run_exactly(options=options, inject=kills((3, 1, "forward")), redone=2)
    assert story(result) == [("reload", [3])]


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["pp --with=inferred", "zero-2 --with=late-group"])
def test_inferred_shapes_of_stages_and_a_parameter_group_that_is_added_late(sharded, layout):
    inject = kills((1, 4, "backward"), (2, 6, "forward"))
    result = sharded.run_exactly(options=f"--layout={layout} --steps=8", limit=NO_COPY, inject=inject)
    assert story(result) == [("replace", [1]), ("replace", [2])]


@pytest.mark.thorough
def test_ranks_that_only_looked_like_replicas_are_not_repaired_from_each_other(sharded):
    options = "--layout=tp-by-hand --with=no-averaging"
    result = sharded.run_exactly(options=options, inject=kills((1, 3, "backward"), (2, 7, "update")), redone=8)
    assert story(result) == [("reload", [1]), ("reload", [2])]
    shutil.rmtree(result.run_dir / "injected")
    assert "resuming at step 14" in sharded.run_exactly(options=options, redone=8).output


@pytest.mark.thorough
def test_with_too_little_memory_it_says_so_and_relies_on_checkpoints(sharded):
    result = sharded.run_exactly(
        "1:9:saved", options="--layout=fsdp", limit="--snapshot-limit=1000", flags=["--checkpoint-every=8"], redone=2
    )
    assert re.search(r"protecting model.* snapshots would take [\d.]+ kB .* relies on checkpoints", result.output)
    assert [(each["strategy"], each["step"]) for each in result.incidents] == [("reload", 8)]


@pytest.mark.parametrize("layout", ["pp-fsdp", *variants("hsdp", "pp", "zero-2", "ep")])
def test_errors_and_faults_in_a_recovery(sharded, layout):
    faults = [
        "exception at backward when rank=1 and step=1",
        "uce-lost at gradients when rank=2 and step=3",
        "communication at backward when rank=0 and step=5",
        "nan at backward when rank=3 and step=7",
        "exception at update when rank=1 and step=9",
        "exception at forward when rank=2 and step=12",
        "kill at rollback when rank=3 and step=12",
    ]
    result = sharded.run_exactly(options=f"--layout={layout}", limit=NO_COPY, inject=";".join(faults), redone=13)
    assert len(result.incidents) == 6 and sharded.process_counts() == [1, 1, 1, 2]


@pytest.mark.thorough
def test_a_rank_with_no_replica_is_drained_and_no_step_is_redone(sharded, pool):
    sharded.allow(5)
    with sharded.start(options="--layout=fsdp") as job, job.engine() as engine:
        sharded.wait_inside(5, engine)
        draining = pool.submit(engine.drain, [2])
        wait_for_detail(engine, "halting at")
        sharded.allow(99)
        draining.result()
        result = job.finish()
    assert (result.code, sharded.results()) == (0, sharded.expected("--layout=fsdp"))
    assert [(each["strategy"], each["steps_redone"]) for each in result.incidents] == [("drain", 0)]
