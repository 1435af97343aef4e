"""Real processes that hold the GIL, are suspended, or sit in a debugger. None of them is a fault."""

import ctypes
import os
import signal

import psutil
import pytest
from processes import start_ttp, variants, wait_until, write

SCRIPT = """
    import ctypes, os, pathlib, pdb, sys, time, ttp

    processor = ttp.Processor()
    processor.register(repair=print, save=print)
    processor.start([ttp.ReplicaGroup((0, 1), 2)])
    pathlib.Path(f"pid-{processor.rank}").write_text(str(os.getpid()))
    print("training")
    if processor.rank == 1 and sys.argv[1] == "gil":
        ctypes.PyDLL(None).sleep(9)
        pathlib.Path("done").touch()
    if processor.rank == 1 and sys.argv[1] == "pdb":
        pdb.Pdb(stdin=open("keyboard"), stdout=sys.stdout, nosigint=True).set_trace()
        pathlib.Path("done").touch()
    began = time.monotonic()
    while processor.rank == 0 and time.monotonic() < began + 6 and sys.argv[1] in ("pdb", "ptrace"):
        with processor.waiting("rank 1"):
            time.sleep(6)
        print("waited")
    while not os.path.exists("done"):
        time.sleep(0.01)
"""
QUICK = {"TTP_SILENCE_TIMEOUT": "3", "TTP_HEARTBEAT_INTERVAL": "0.2"}


def start(directory, mode, *flags):
    flags = ["--hang-timeout=2", "--checkpoint-every=0", *flags]
    return start_ttp(directory, *flags, write(directory, SCRIPT), mode, ranks=2, env=QUICK)


def assert_undisturbed(command):
    result = command.finish()
    assert (result.code, result.incidents, "hang" in result.output) == (0, [], False)


@pytest.mark.parametrize("relay", ["--no-relay", *variants("--relay")])
def test_the_gil_may_be_held_for_three_times_the_silence_timeout(tmp_path, relay):
    with start(tmp_path, "gil", relay) as command:
        assert_undisturbed(command)


def test_a_rank_in_pdb_is_left_alone(tmp_path):
    os.mkfifo(tmp_path / "keyboard")
    keyboard = os.open(tmp_path / "keyboard", os.O_RDWR)
    with start(tmp_path, "pdb") as command:
        command.wait_for_output("waited")
        os.write(keyboard, b"continue\n")
        assert_undisturbed(command)
    os.close(keyboard)


def test_a_rank_that_a_tracer_has_stopped_is_left_alone(tmp_path):
    attach, detach, ptrace = 16, 17, ctypes.CDLL(None).ptrace
    with start(tmp_path, "ptrace") as command:
        command.wait_for_output("training", 2)
        pid = int((tmp_path / "pid-1").read_text())
        if ptrace(attach, pid, None, None):
            pytest.skip("ptrace is not allowed here")
        os.waitpid(pid, 0x40000000)
        os.kill(pid, signal.SIGSTOP)  # its other threads, as gdb would
        command.wait_for_output("waited")
        ptrace(detach, pid, None, None)
        os.kill(pid, signal.SIGCONT)
        (tmp_path / "done").touch()
        assert_undisturbed(command)


def test_ctrl_z_stops_the_ranks_too_and_is_only_a_pause(tmp_path):
    with start(tmp_path, "idle") as command:
        command.wait_for_output("training", 2)
        family = [psutil.Process(int((tmp_path / f"pid-{rank}").read_text())) for rank in (0, 1)]
        family.append(psutil.Process(command.process.pid))
        command.process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in family), "all to stop")
        with pytest.raises(psutil.TimeoutExpired):  # for longer than the silence timeout
            family[0].wait(4)
        command.process.send_signal(signal.SIGCONT)
        (tmp_path / "done").touch()
        assert_undisturbed(command)
