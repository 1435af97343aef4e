"""Several gloo ranks that share one GPU. Each test skips without one."""

import subprocess
import sys

import pytest
import test_moves
import test_shrinking
import torch

# In another process, so that this one takes no memory on the GPU.
PROBE = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
pytestmark = pytest.mark.skipif(not torch.version.cuda or subprocess.call(PROBE) != 0, reason="there is no GPU")


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.setenv("RIG_DEVICE", "cuda")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.mark.parametrize("options", ["--workers 0", "--accumulate 2 --with scaler --with views --with logging"])
def test_kills_errors_and_corruption_are_repaired_exactly(rig, options):
    faults = ("kill:0:3:buckets", "lose:2:5:forward", "kill:1:7:update")
    inject = "bitflip at forward when rank=3 and step=9; uce-corrupted at backward when rank=2 and step=11"
    flags = ("--checkpoint-every=2", "--checksum-every=1")
    result = rig.run_exactly(*faults, options=options, flags=flags, inject=inject, redone=12)
    assert [each["strategy"] for each in result.incidents] == ["replace", "retry", "replace", "retry", "reload"]


def test_shrinking_and_growing(rig):
    test_shrinking.test_four_three_two_four_across_epochs_with_an_uneven_last_batch(rig)


def test_collectives_while_shrunk_and_a_resume(rig):
    options = "--accumulate 2 --with unused --with logging"
    test_shrinking.test_a_job_that_lost_rank_0_is_repaired_reloaded_and_exported_while_shrunk(rig, options)


def test_planned_moves(rig, pool):
    test_moves.test_pause_save_drain_and_stop_each_with_a_fault_in_its_middle(rig, pool)
