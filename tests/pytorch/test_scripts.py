"""The things that scripts do, each through kills and errors on both sides of the gate."""

import pytest
from processes import variants

MIXED = [
    "kill:1:0:gradients",
    "kill:0:3:forward",
    "kill:2:5:end",
    "raise:3:7:buckets",
    "kill:3:8:between",
    "kill:0:11:update",
]


@pytest.mark.parametrize(
    "options",
    [
        "--loader shuffled --workers 0 --accumulate 2 --with scaler --with views",
        "--loader persistent --accumulate 3 --with best",
        "--loader seeded --with manual-accumulation",
        "--loader iterable --with unused --with kept-gradients",
        *variants(
            "--loader stateful-shuffled --with local-sum",
            "--loader function --with noisy-tail",
            "--with late-group",
            "--with logging --with no-dicts --with lr-from-loss --with nan-guard",
            "--workers 3 --with noisy-gap",
        ),
    ],
)
def test_exact_with(rig, options):
    rig.run_exactly(*MIXED, options=options)


@pytest.mark.thorough
def test_a_second_update_in_one_step(rig):
    rig.run_exactly(
        "kill:1:0:second", "kill:0:4:second", "raise:2:7:second", options="--with second-update --with no-dicts"
    )


def test_an_interrupted_evaluation_runs_again(rig):
    faults = ["kill:0:4:evaluation", "raise:1:8:evaluation", "kill:2:8:backward", "kill:3:12:evaluation"]
    rig.run_exactly(*faults, options="--with evaluation")


@pytest.mark.thorough
def test_kept_gradient_views_round_alike_on_three_ranks(rig):
    rig.run_exactly("kill:1:5:gradients", options="--with views --with kept-gradients", ranks=3)


@pytest.mark.parametrize(("feature", "why"), [("best", "a collective after the update"), ("noisy-tail", "rank 1 did")])
def test_a_recovery_that_could_not_be_exact_says_so(rig, feature, why):
    result = rig.run("kill:1:6:updated", options=f"--with {feature} --copy-limit 0")
    assert result.code == 0
    assert why in result.incidents[0]["inexact"]
    assert "NOT EXACT" in result.output
    assert all(rank["shared"]["best"] > 0 for rank in rig.results())


@pytest.mark.thorough
def test_large_messages_are_cut_in_the_middle(rig):
    rig.run_exactly("kill:1:2:buckets", "raise:0:3:buckets", options="--width 1500 --steps 5 --workers 0")


def test_a_script_that_rejects_the_lost_loss_still_recovers(rig):
    options = "--with logging --with no-dicts"
    result = rig.run("kill:1:6:updated", options=f"{options} --with nan-guard --copy-limit 0")
    assert (result.code, result.incidents[0]["strategy"]) == (0, "replace")
    assert "cut the step short" in result.incidents[0]["inexact"]
    assert [rank["optimizer"] for rank in rig.results()] == [rank["optimizer"] for rank in rig.expected(options)]


def test_a_replacement_knows_what_its_rank_does_between_steps(rig):
    rig.run_exactly("kill:0:4:forward", "kill:0:6:between", options="--with lone-draw")


def test_weights_that_an_evaluation_wrote_to_are_not_given_up_for_want_of_a_copy(rig):
    result = rig.run("kill:1:8:backward", options="--with evaluation --copy-limit 0")
    assert result.code == 0
    assert "too large to copy" in result.incidents[0]["inexact"]
    assert rig.results() == rig.expected("--with evaluation")


def test_replayed_data_that_shares_a_generator_with_dropout_says_so_only_when_replayed(rig):
    result = rig.run("raise:1:3:forward", "kill:1:4:forward", options="--loader iterable --workers 0")
    assert ["replayed" in incident["inexact"] for incident in result.incidents] == [False, True]
