"""The NumPy example, which uses `ttp.Processor` alone."""

import contextlib
import os
import re
import signal
import sys

import psutil
import pytest
from processes import BIN, ROOT, Command, run_ttp, start_ttp, wait_until, write

EXAMPLE = ROOT / "examples" / "numpy_training.py"


def weights(output):
    return re.findall(r"weights (\w+)", output)


@pytest.fixture(scope="module")
def fault_free(tmp_path_factory):
    found = weights(run_ttp(tmp_path_factory.mktemp("fault-free"), EXAMPLE, ranks=3).output)
    assert len(found) == 3
    return found


@pytest.mark.parametrize("spares", [0, 1])
def test_it_recovers_from_a_kill_and_from_lost_state(tmp_path, fault_free, spares):
    result = run_ttp(tmp_path, f"--spares={spares}", EXAMPLE, "--kill=0:20", "--lose-state=2:40", ranks=3)
    assert (result.code, weights(result.output)) == (0, fault_free)
    assert [incident["strategy"] for incident in result.incidents] == ["replace", "retry"]
    line = r"ttp: incident 1: rank 0 was killed by SIGKILL; replace took [\d.]+ s, resumed at step 20, 1 step redone\n"
    assert re.search(line, result.output)


def test_it_saves_and_resumes(tmp_path, fault_free):
    result = run_ttp(tmp_path, "--strategies=save", EXAMPLE, "--kill=0:20", ranks=3)
    assert (result.code, result.checkpoints) == (1, ["step-000000020"])
    assert weights(run_ttp(tmp_path, EXAMPLE, ranks=3).output) == fault_free


@contextlib.contextmanager
def daemon(directory):
    with Command(directory, BIN / "ttp-controller", "--run-dir=run", env={"TTP_WORLD_SIZE": "3"}) as command:
        command.wait_for_output("listening on")
        yield command, re.search(r"listening on (\S+);", command.output)[1]


def test_a_launcher_can_use_a_controller_daemon(tmp_path, fault_free):
    with daemon(tmp_path) as (controller, address):
        second = run_ttp(tmp_path, EXAMPLE, ranks=3)
        assert second.code == 2
        assert f"held by process {controller.process.pid}" in second.output
        assert "world size 2" in run_ttp(tmp_path, f"--controller={address}", EXAMPLE, ranks=2).output
        result = run_ttp(tmp_path, f"--controller={address}", EXAMPLE, "--kill=1:20", ranks=3)
        assert (result.code, weights(result.output)) == (0, fault_free)
        assert controller.finish().code == 0


def test_ranks_and_replacements_can_be_started_by_hand(tmp_path, fault_free):
    with daemon(tmp_path) as (controller, _), contextlib.ExitStack() as stack:

        def start(rank):
            env = {"RANK": str(rank), "WORLD_SIZE": "3", "TTP_RUN_DIR": "run"}
            return stack.enter_context(Command(tmp_path, sys.executable, EXAMPLE, "--kill=1:20", env=env))

        ranks = [start(rank) for rank in range(3)]
        assert ranks[1].finish().code == -signal.SIGKILL
        ranks[1] = start(1)
        assert [found for rank in ranks for found in weights(rank.finish().output)] == fault_free
        assert controller.finish().code == 0


def test_spares_are_refilled_and_losing_them_or_their_template_is_harmless(tmp_path):
    with start_ttp(tmp_path, "--spares=2", EXAMPLE, "--steps=100000000", ranks=2) as command:
        launcher = psutil.Process(command.process.pid)

        def sorted_out():
            with contextlib.suppress(psutil.Error):
                children = launcher.children()
                ranks = [child for child in children if len(child.net_connections("tcp")) >= 3]
                others = [child for child in children if child not in ranks and child.status() != "zombie"]
                return (ranks, others) if (len(ranks), len(others)) == (2, 3) else None

        _, others = wait_until(sorted_out, "two ranks, two spares and the template")
        for process in others:
            process.kill()
        wait_until(lambda: not any(process.is_running() for process in others), "them to end")
        for number in range(1, 4):
            ranks, others = wait_until(sorted_out, "the spares to be refilled")
            os.kill(ranks[0].pid, signal.SIGKILL)
            command.wait_for_output(f"incident {number}:")
            assert set(wait_until(sorted_out, "a refill")[0]) - set(ranks) <= set(others)
        command.process.send_signal(signal.SIGINT)
        assert [incident["strategy"] for incident in command.finish().incidents] == ["replace"] * 3 + ["save"]


@pytest.mark.parametrize("flag", ["--spares=1", "--rank-env=1:DEBUG=1"])
def test_a_replacement_runs_the_code_that_its_peers_started_with(tmp_path, fault_free, flag):
    write(tmp_path, EXAMPLE.read_text(), "training.py")
    script = """
        import pathlib

        def main():
            import training

            for file in (__file__, training.__file__):
                pathlib.Path(file).write_text("raise SystemExit('edited')")
            training.main()

        main()
    """
    result = run_ttp(tmp_path, flag, write(tmp_path, script), "--kill=1:20", ranks=3)
    assert (result.code, weights(result.output)) == (0, fault_free)
