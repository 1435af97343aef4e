"""When training cannot go on, its state is saved, and running again resumes from it."""

import hashlib
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from processes import SCRIPTS, run_ttp, start_ttp, variants, write
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict


@pytest.mark.parametrize(
    ("fault", "options", "step"),
    [("kill:0:7:backward", "", 7), ("kill:2:3:updated", "--loader persistent --accumulate 3 --with best", 3)],
)
def test_the_last_gasp_resumes_exactly_and_survives_another_kill(rig, fault, options, step):
    result = rig.run(fault, options=options, flags=["--strategies=save"])
    assert (result.code, result.checkpoints) == (1, [f"step-{step:09d}"])
    assert f"resuming at step {step}" in rig.run_exactly(fault, f"kill:1:{step}:forward", options=options).output


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("bug:2:7:forward", 7),
        ("bug:0:7:updated", 8),
        *variants(("bug:all:7:backward", 7), ("bug:all:7:updated", 8)),
        ("bug:all:7:between", 8),
        ("bug:3:12:export", 12),
    ],
)
def test_a_bug_ends_the_job_with_state_saved_and_one_traceback(rig, fault, step):
    result = rig.run(fault)
    assert (result.code, result.checkpoints) == (1, [f"step-{step:09d}"])
    assert result.output.count("Traceback") == 1
    assert "raise ERRORS[kind]" in result.output
    assert f"resuming at step {step} " in rig.run_exactly().output


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash:1:5:forward", "3 times in a row"),
        ("exit:1:5:forward", "SystemExit: 3"),
        ("quit:1:5:forward", "rank 1 left its script"),
    ],
)
def test_a_rank_that_cannot_get_past_a_step_ends_the_job_with_state_saved(rig, fault, message):
    result = rig.run(fault)
    assert (result.code, result.checkpoints) == (1, ["step-000000005"])
    assert message in result.output


@pytest.mark.parametrize(("fault", "step"), [("lose:0:5:between", 6), ("exit:all:5:between", 6)])
def test_a_rank_that_leaves_between_steps_saves_only_good_state(rig, fault, step):
    result = rig.run(fault, flags=["--strategies=retry"])
    assert (result.code, result.checkpoints) == (1, [f"step-{step:09d}"])
    assert f"resuming at step {step} " in rig.run_exactly().output


def test_state_that_is_torn_everywhere_is_not_saved(rig):
    result = rig.run("raise:all:5:update", ranks=1, flags=["--strategies=retry,replace"])
    assert (result.code, result.checkpoints) == (1, [])
    assert "nothing was saved, as some of the state has no intact holder" in result.output


def test_ctrl_c_saves_and_leaves_no_process(rig, tmp_path):
    options = "--steps 60 --with logging --with no-dicts"
    (tmp_path / "hold").write_text("59")
    with start_ttp(tmp_path, SCRIPTS / "rig.py", tmp_path, *options.split()) as command:
        command.wait_for_output("logged 30 ")
        command.process.send_signal(signal.SIGINT)
        result = command.finish()
    assert (result.code, len(result.checkpoints)) == (1, 1)
    (tmp_path / "hold").unlink()
    assert "resuming at step" in rig.run_exactly(options=options).output


SMALL = """
    import hashlib, sys, torch, ttp.torch
    job = ttp.torch.init()
    net = torch.nn.Sequential(torch.nn.Linear(4, int(sys.argv[1])), torch.nn.Linear(int(sys.argv[1]), 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(3):
        with step:
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    for tensor in (net[0].weight, optimizer.state[net[0].weight]["exp_avg"]):
        print(hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest())
    raise ValueError("in the export")
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_pytorch_loads_the_checkpoint_and_another_model_is_refused(tmp_path):
    result = run_ttp(tmp_path, write(tmp_path, SMALL), 8, ranks=2)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(net.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
    dcp.load(state, checkpoint_id=result.run_dir / "checkpoints" / "step-000000003")
    set_state_dict(net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for tensor in (net[0].weight, optimizer.state[net[0].weight]["exp_avg"]):
        assert hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest() in result.output
    other = run_ttp(tmp_path, "script.py", 9, ranks=2)
    assert "does not fit this script" in other.output
    assert (other.code, other.checkpoints) == (1, ["step-000000003"])
    other = run_ttp(tmp_path, write(tmp_path, SMALL.replace("AdamW", "Adamax")), 8, ranks=2)
    assert "has optimizer as AdamW, which this script does not" in other.output


def test_the_checkpoints_writer_imports_nothing(tmp_path):
    """A loader's worker that was forked meanwhile would inherit the module's lock."""
    script = """
        import sys, threading, torch, ttp.torch

        def note_import(event, arguments):
            if event == "import" and threading.current_thread().name == "ttp-checkpoint":
                print("the writer imports", arguments[0])

        sys.addaudithook(note_import)
        job = ttp.torch.init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.AdamW(model.parameters())
        job.protect(model=model, optimizer=optimizer)
        for step in job.steps(3):
            with step:
                model(torch.randn(4)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    """
    result = run_ttp(tmp_path, write(tmp_path, script), ranks=1)
    assert (result.code, result.checkpoints) == (0, ["step-000000003"])
    assert "the writer imports" not in result.output
