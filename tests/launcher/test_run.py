"""`ttp run` as a stand-in for torchrun."""

import json
import signal
import socket

import pytest
from processes import BIN, Command, run_ttp, start_ttp, wait_until, write

SHOW = """
    import json, os, sys
    print(json.dumps({"env": dict(os.environ), "argv": sys.argv, "path": sys.path[0], "name": __name__}))
"""
WITH_CHILDREN = """
    import subprocess, time
    subprocess.Popen(["sleep", "600"])
    print("up", flush=True)
    time.sleep(600)
"""


def shown(result):
    lines = [json.loads(line) for line in result.output.splitlines() if line.startswith("{")]
    return sorted(lines, key=lambda line: line["env"]["RANK"])


def test_ranks_get_torchruns_environment_and_their_arguments_untouched(tmp_path):
    arguments = ["--spares", "two words", "$HOME", "-m", "--"]
    flags = ["--standalone", "--rdzv_id=job7", "--max_restarts", "2", "--rdzv-backend=c10d", "--nnodes=1"]
    result = run_ttp(tmp_path, *flags, write(tmp_path, SHOW, "sub/script.py"), *arguments, ranks=2)
    assert result.code == 0
    first, second = shown(result)
    expected = {"RANK": "1", "LOCAL_RANK": "1", "ROLE_RANK": "1", "GROUP_RANK": "0", "ROLE_NAME": "default"}
    expected |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "ROLE_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "1"}
    expected |= {"TORCHELASTIC_RUN_ID": "job7", "TORCHELASTIC_MAX_RESTARTS": "2", "TORCHELASTIC_RESTART_COUNT": "0"}
    assert expected.items() <= second["env"].items()
    assert first["env"]["MASTER_PORT"] == second["env"]["MASTER_PORT"]
    assert (first["argv"][1:], first["path"], first["name"]) == (arguments, str(tmp_path / "sub"), "__main__")


def test_modules_and_executables_run_too(tmp_path):
    write(tmp_path, SHOW, "package/__main__.py")
    assert [line["path"] for line in shown(run_ttp(tmp_path, "-m", "package", ranks=1))] == [str(tmp_path)]
    assert "rank 1\n" in run_ttp(tmp_path, "--no_python", "sh", "-c", "echo rank $RANK", ranks=2).output


def test_each_run_gets_a_directory_of_its_own(tmp_path):
    for _ in range(2):
        with Command(tmp_path, BIN / "ttp", "run", write(tmp_path, "")) as command:
            assert command.finish().code == 0
    assert len(list((tmp_path / "ttp-runs").iterdir())) == 2


def test_output_goes_to_a_log_for_each_rank_and_to_the_console_as_asked(tmp_path):
    script = write(
        tmp_path, "import os, sys; r = os.environ['RANK']; print('out', r); print('err', r, file=sys.stderr)"
    )
    result = run_ttp(tmp_path, "--redirects=0:1", "--tee=1:2", "--local-ranks-filter=0,1", script, ranks=3)
    assert sorted(line for line in result.output.splitlines() if "status page" not in line) == [
        "[default1]:err 1",
        "err 0",
        "out 1",
        f"ttp: run directory {result.run_dir}",
    ]
    for rank in range(3):
        log = (result.run_dir / "logs" / f"rank-{rank}.log").read_text()
        assert sorted(log.splitlines()) == [f"err {rank}", f"out {rank}"]


def test_an_error_on_every_rank_is_shown_once(tmp_path):
    result = run_ttp(tmp_path, write(tmp_path, "import no_such_library"))
    assert result.code == 1
    assert result.output.count("Traceback") == result.output.count("No module named") == 1
    assert "runpy" not in result.output


def test_one_failing_rank_ends_the_others(tmp_path):
    script = write(tmp_path, "import os, sys, time; sys.exit(7) if os.environ['RANK'] == '2' else time.sleep(600)")
    result = run_ttp(tmp_path, script)
    assert result.code == 1
    assert "rank 2 exited with status 7" in result.output


def test_max_restarts_starts_the_job_again(tmp_path):
    script = write(tmp_path, "import os, sys; sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] != '2')")
    assert run_ttp(tmp_path, "--max-restarts=1", script, ranks=2).code == 1
    assert run_ttp(tmp_path, "--max-restarts=2", script, ranks=2).code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script missing.py. Check the path"),
        (["-m", "missing.train"], "there is no module missing.train"),
        (["--sparse=1", "script.py"], "--spares"),
        (["--spares=-1", "script.py"], "not in the range"),
        (["--nproc-per-node=many", "script.py"], "auto, cpu or gpu"),
        (["--strategies=retry,magic", "script.py"], "choose one or more of"),
        (["--inject=kill at lunch", "script.py"], "it needs a point"),
        (["--hang-timeout=soon", "script.py"], "Correct --hang-timeout"),
        (["--nnodes=2", "script.py"], "nowhere to meet"),
        (["--nnodes=3:2", "script.py"], "no number of nodes"),
        (["--interface=none0", "script.py"], "no interface"),
        (["--tee=5", "script.py"], "names no streams"),
        (["--run-dir=script.py", "script.py"], "Give a writable --run-dir"),
        (["--controller=nowhere", "script.py"], "HOST:PORT"),
        (["--no-python", "script.py"], "not an executable"),
    ],
)
def test_bad_input_is_refused_at_start(tmp_path, arguments, message):
    write(tmp_path, "print('ran')")
    result = run_ttp(tmp_path, *arguments)
    assert result.code == 2
    assert message in result.output
    assert "Traceback" not in result.output
    assert "ran\n" not in result.output


def test_a_taken_master_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_ttp(tmp_path, f"--master_port={port}", write(tmp_path, ""))
    assert result.code == 2
    assert f"cannot use port {port}" in result.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(tmp_path, number):
    with start_ttp(tmp_path, write(tmp_path, WITH_CHILDREN), ranks=2) as command:
        command.wait_for_output("up\n", 2)
        # The launcher, the template, a spare, and two ranks with a child each.
        wait_until(lambda: len(command.family()) == 7, "the spare")
        command.process.send_signal(number)
        wait_until(lambda: not command.family(), "all processes to end")
        assert command.finish().code == {signal.SIGINT: 1, signal.SIGTERM: 75, signal.SIGKILL: -9}[number]


def test_a_second_interrupt_ends_ranks_that_ignore_the_first(tmp_path):
    script = write(tmp_path, "import signal, time; signal.signal(2, signal.SIG_IGN); print('up'); time.sleep(600)")
    with start_ttp(tmp_path, "--shutdown-timeout=600", script, ranks=1) as command:
        command.wait_for_output("up\n")
        command.process.send_signal(signal.SIGINT)
        command.wait_for_output("stops at once")
        command.process.send_signal(signal.SIGINT)
        assert command.finish().code == 1


def test_ranks_do_not_share_random_seeds(tmp_path):
    script = "import random, numpy, torch; print('draws', random.random(), numpy.random.rand(), torch.rand(1).item())"
    output = run_ttp(tmp_path, write(tmp_path, script), ranks=2).output
    first, second = (line.split()[1:] for line in output.splitlines() if line.startswith("draws"))
    assert not set(first) & set(second)
