"""Going on without ranks, and getting them back. In float64, such a run equals plain DDP's to within 1e-9."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import run_ttp, variants, wait_for_detail, wait_until, write

NO_SPARE = ("--strategies=shrink", "--spares=0")


def grow(rig, engine, *, then_allow):
    """The job is held in a step until its newcomers are ready, so they join at a known one."""
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(engine.grow)
        wait_until(lambda: all(r.state == "ready" for r in engine.status().ranks if r.carrier is not None), "newcomers")
        wait_for_detail(engine, "halting at")
        rig.allow(then_allow)
        return growing.result()


@pytest.mark.thorough
def test_four_three_two_four_across_epochs_with_an_uneven_last_batch(rig):
    # An epoch has 6 steps, and the last has 2 samples for each rank.
    options = "--with double --with counter --with last-index --with clip --samples 88 --steps 26"
    rig.allow(16)
    with (
        rig.start("kill:2:3:backward", "kill:0:9:updated", options=options, flags=NO_SPARE) as job,
        job.engine() as engine,
    ):
        rig.wait_inside(16, engine)
        assert [rank.carrier for rank in engine.status().ranks] == [1, None, 3, None]
        assert grow(rig, engine, then_allow=99).text == "all 4 ranks are training"
        result = job.finish()
    assert result.code == 0 and "NOT EXACT" not in result.output
    story = [(i["strategy"], i["training_ranks"]) for i in result.incidents]
    assert story == [("shrink", 3), ("shrink", 2), ("grow", 4)]
    assert (result.incidents[2]["step"], result.incidents[2]["steps_redone"]) == (17, 0)
    assert rig.process_counts() == [2, 1, 2, 1]
    rig.assert_close(options)
    seen = [torch.load(rig.directory / f"state-{rank}.pt", "cpu")["seen"]["indices"] for rank in range(4)]
    for epoch in range(4):
        assert sorted(index for each in seen for index in each[22 * epoch : 22 * epoch + 22]) == list(range(88))


def test_no_sample_repeats_after_a_drain_or_a_kill_within_an_epoch(rig):
    """Field case 4."""
    options = "--with double --samples 1003 --steps 63 --workers 0 --width 16"
    rig.allow(5)
    with rig.start("kill:3:30:forward", options=options, flags=NO_SPARE) as job, job.engine() as engine:
        rig.wait_inside(5, engine)
        with ThreadPoolExecutor() as pool:
            draining = pool.submit(engine.drain, [1], shrink=True)
            wait_for_detail(engine, "halting at")
            rig.allow(15)
            assert draining.result().text == "rank 1 drained; 3 of 4 ranks go on"
        rig.wait_inside(15, engine)
        grow(rig, engine, then_allow=40)
        rig.wait_inside(40, engine)
        grow(rig, engine, then_allow=99)
        result = job.finish()
    assert result.code == 0
    assert [(i["strategy"], i["steps_redone"]) for i in result.incidents] == [
        ("drain", 0),
        ("grow", 0),
        ("shrink", 1),
        ("grow", 0),
    ]
    counts = Counter(
        i for rank in range(4) for i in torch.load(rig.directory / f"state-{rank}.pt", "cpu")["seen"]["indices"]
    )
    assert counts.keys() == set(range(1003)) and counts.total() == 1004
    assert result.output.count("each epoch has 1 of the 1003 samples twice") == 1
    rig.assert_close(options)


@pytest.mark.parametrize(
    "options",
    [
        "--loader stateful --accumulate 2 --with scaler --with views --with kept-gradients --with logging",
        *variants("--loader function --with unused --with kept-gradients", "--loader persistent --accumulate 3"),
    ],
)
def test_a_job_that_lost_rank_0_is_repaired_reloaded_and_exported_while_shrunk(rig, options):
    options += " --with double"
    flags = ("--strategies=retry,shrink,reload", "--spares=0", "--checkpoint-every=2")
    inject = "uce-corrupted at backward when rank=2 and step=9"
    result = rig.run(
        "kill:0:2:backward", "lose:1:4:forward", "kill:3:7:update", options=options, flags=flags, inject=inject
    )
    assert result.code == 0 and "NOT EXACT" not in result.output
    assert [i["strategy"] for i in result.incidents] == ["shrink", "retry", "shrink", "reload"]
    assert not (rig.directory / "state-1.pt").exists()
    rig.assert_close(options, present=[0, 2])
    # The checkpoint has every rank's private state, so the job resumes at full size.
    longer = f"{options} --steps 15"
    assert rig.run(options=longer).code == 0
    rig.assert_close(longer)


def test_a_late_replacement_joins_by_itself_and_min_ranks_is_kept(rig):
    options = "--with double --workers 0"
    rig.allow(6)
    flags = ("--strategies=shrink", "--min-ranks=3")
    faults = ("kill:1:3:forward", "kill:2:9:forward", "kill:3:9:forward")
    with rig.start(*faults, options=options, flags=flags) as job, job.engine() as engine:
        wait_until(lambda: (s := engine.status()).incidents > 1 or s.detail.startswith("halting at"), "its return")
        rig.allow(99)
        result = job.finish()
    assert [i["strategy"] for i in result.incidents] == ["shrink", "grow", "save"]
    assert (
        result.code == 1
        and "the job is not shrunk, as 2 of its ranks would be left, and min_ranks is 3" in result.output
    )
    assert rig.run(options=options).code == 0
    rig.assert_close(options)


SCRIPT = """
    import torch, torch.distributed as dist, ttp.torch
    from torch.utils.data import DataLoader, DistributedSampler

    job = ttp.torch.init()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job.protect(model=model, optimizer=optimizer)

    def train(x):
        model(x).square().sum().backward()

    for step in job.steps(6, data={data}):
        with step:
            {body}
            optimizer.step()
            optimizer.zero_grad()
    dist.all_reduce(count := torch.tensor(1))
    print("ended as rank", job.rank, dist.get_rank(), "of", dist.get_world_size(), int(count), job.missing_ranks)
"""
FUNCTION = "lambda number, rank: torch.full((2,), number + rank / 8)"
LOOP = "for x in step.batches: train(x)"


@pytest.mark.parametrize(
    ("data", "body", "reason"),
    [
        (FUNCTION, f"{LOOP}; dist.all_gather([x.clone(), x.clone()], x)", "a collective call of its own (allgather)"),
        # This one shows only once the job has shrunk.
        (FUNCTION, f"{LOOP}; torch.nn.utils.clip_grad_norm_(model.parameters(), 1)", "changes the gradients inside"),
        *variants(
            (None, "train(torch.ones(2))", "its batches do not come from step.batches"),
            (FUNCTION, "n = len(list(step.batches)); [train(x / n) for x in step.batches]", "with no all-reduce"),
            (FUNCTION, f"{LOOP}; model.module.weight.grad.data.clamp_(-0.1, 0.1)", "changes the gradients inside"),
            (FUNCTION, f"{LOOP}; model.module.bias.data.mul_(0.9)", "it changes weights"),
            (FUNCTION, "train(step.batches[0])", "it indexes step.batches"),
            (FUNCTION, "train(*step.batches)", "it runs a backward pass outside the loop"),
            (FUNCTION, f"{LOOP}; optimizer.step()", "it updates the weights before the loop"),
            (FUNCTION, f"{LOOP}; step.index < 3 or dist.barrier()", "a collective call of its own (barrier)"),
            (
                FUNCTION,
                "[train(x) for x in step.batches]; dist.broadcast(torch.ones(1), 1)",
                "a root other than rank 0",
            ),
            ("DataLoader(torch.ones(8, 2))", LOOP, "no DataLoader with a stock DistributedSampler"),
            (
                "DataLoader(x := torch.ones(8, 2), sampler=DistributedSampler(x, seed=job.rank))",
                LOOP,
                "the ranks' loaders differ",
            ),
        ),
    ],
)
def test_a_script_that_would_train_differently_is_saved_instead(tmp_path, data, body, reason):
    script = write(tmp_path, SCRIPT.format(data=data, body=body))
    result = run_ttp(tmp_path, *NO_SPARE, "--inject=kill at forward when rank=1 and step=3", script, ranks=2)
    assert result.code == 1 and reason in result.output.partition("the job is not shrunk, as ")[2].splitlines()[0]
    assert [(i["strategy"], i["step"]) for i in result.incidents] == [("save", 3)]


def test_ranks_and_collectives_while_shrunk(tmp_path):
    body = """
            ranks, total = [], torch.zeros(1)
            for x in step.batches:
                train(x / len(step.batches))
                ranks.append((job.rank, dist.get_rank()))
                total += 10**job.rank
            dist.all_reduce(total)
            names, flat, word = [None] * 4, torch.zeros(4), [job.rank == 0 and "from rank 0"]
            dist.all_gather_object(names, job.rank)
            dist.all_gather_into_tensor(flat, torch.tensor([job.rank + 0.5]))
            dist.broadcast_object_list(word)
            torch.rand(1)
            print(step.index, job.rank, ranks, len(step.batches), total.item(), names, flat.tolist(), word)
    """
    script = write(tmp_path, SCRIPT.format(data=FUNCTION, body=body))
    result = run_ttp(tmp_path, *NO_SPARE, "--inject=kill at forward when rank=0 and step=2", script)
    assert result.code == 0
    common = "1 1111.0 [0, 0, 2, 3] [0.5, 0.5, 2.5, 3.5] ['from rank 0']"
    assert f"5 0 [(0, 0), (1, 1)] {common}" in result.output and f"5 3 [(3, 3)] {common}" in result.output
    assert sorted(line for line in result.output.splitlines() if line.startswith("ended")) == [
        f"ended as rank {rank} {rank} of 4 4 (0,)" for rank in (0, 2, 3)
    ]
    assert result.output.count("ttp: NOT EXACT: the script draws random numbers") == 1
    assert (
        "NOT EXACT: a sum over the ranks outside a step" in result.output
        and "rank 1 stood in for rank 0" in result.output
    )


def test_gradients_that_are_divided_by_a_count_of_batches_never_reach_the_weights(tmp_path):
    body = "n = len([train(x) for x in step.batches]); model.module.weight.grad /= n"
    script = write(tmp_path, SCRIPT.format(data=FUNCTION, body=body))
    result = run_ttp(tmp_path, *NO_SPARE, "--inject=kill at forward when rank=1 and step=3", script, ranks=3)
    assert "its gradients then differ between ranks" in result.output
    assert [(i["strategy"], i["step"]) for i in result.incidents] == [("save", 3)]


@pytest.mark.parametrize(
    ("layout", "lost", "carriers"),
    [
        ("hsdp", 1, [2, 3, None, None]),
        *variants(("pp", 3, [None, 0, None, 2]), ("tp", 2, [None, None, 0, 1])),
        *variants(("ep", 0, [2, 3, None, None]), ("zero-2", 3, [None, None, 0, 1])),
    ],
)
def test_a_hybrid_job_drops_a_whole_replica_and_gets_it_back(sharded, layout, lost, carriers):
    options = f"--layout={layout} --with=double" + " --with=clip --accumulate=2" * (layout == "hsdp")
    sharded.allow(6)
    with sharded.start(f"{lost}:2:gradients", options=options, flags=NO_SPARE) as job, job.engine() as engine:
        sharded.wait_inside(6, engine)
        assert [rank.carrier for rank in engine.status().ranks] == carriers
        assert grow(sharded, engine, then_allow=99).text == "all 4 ranks are training"
        result = job.finish()
    assert result.code == 0 and "NOT EXACT" not in result.output
    assert [(i["strategy"], i["training_ranks"]) for i in result.incidents] == [("shrink", 2), ("grow", 4)]
    sharded.assert_close(options)
