"""How processes end that are still in their set-up, and so have no trained weights to export."""

import signal

import psutil
from processes import ROOT, run_ttp, start_ttp, wait_until, write

NEWCOMER = """
    import os, pathlib, threading, ttp

    processor = ttp.Processor()
    if processor.replacement and processor.rank == 1:
        raise OSError("the port is taken")
    if processor.replacement:
        pathlib.Path("standby").write_text(str(os.getpid()))
    ending = threading.Event()
    processor.register(repair=print, save=print, stop=lambda context: ending.set())
    try:
        processor.start([ttp.ReplicaGroup((0, 1), 2)])
        while not pathlib.Path("end").exists() and not ending.wait(0.01):
            pass
    finally:
        pathlib.Path(f"exported-{processor.rank}-{processor.replacement}").touch()
"""


def test_standbys_leave_neither_an_export_nor_a_traceback(tmp_path):
    with start_ttp(tmp_path, "--standby", write(tmp_path, NEWCOMER), ranks=2) as job:
        job.wait_for_output("the standby for rank 1 raised OSError")
        with job.engine() as engine:
            wait_until(lambda: not engine.status().ranks[0].note, "the other standby")
        job.process.send_signal(signal.SIGSTOP)  # so that nothing but the standby itself can end it
        [standby] = [each for each in job.family() if each.pid == int((tmp_path / "standby").read_text())]
        standby.send_signal(signal.SIGINT)
        wait_until(lambda: standby.status() == psutil.STATUS_ZOMBIE, "its end")
        job.process.send_signal(signal.SIGCONT)
        (tmp_path / "end").touch()
        assert job.finish().code == 0
    assert sorted(path.name for path in tmp_path.glob("exported-*")) == ["exported-0-False", "exported-1-False"]
    assert not list(tmp_path.glob("run/logs/*.json"))


def test_ctrl_c_does_not_have_a_replacement_export_from_its_set_up(tmp_path):
    script = """
        import os, pathlib, threading, ttp

        processor, stop = ttp.Processor(), threading.Event()
        processor.register(repair=print, save=print, stop=lambda context: stop.set())
        try:
            if processor.replacement:
                print("loading data")
                threading.Event().wait()
            processor.start([ttp.ReplicaGroup((0, 1), 2)])
            if processor.rank == 1:
                os._exit(1)
            stop.wait()
            processor.wait_for_verdict()
        finally:
            pathlib.Path(f"exported-{processor.rank}").touch()
    """
    with start_ttp(tmp_path, write(tmp_path, script), ranks=2) as job:
        job.wait_for_output("loading data")
        job.process.send_signal(signal.SIGINT)
        assert job.finish().code == 1
    assert [path.name for path in tmp_path.glob("exported-*")] == ["exported-0"]


LOADING = """
    import pathlib, threading, time, ttp

    processor = ttp.Processor()
    processor.register(stop=lambda context: time.sleep(0.5))  # so slow that the launcher's signal comes first
    try:
        print("loading data")
        threading.Event().wait()
    finally:
        pathlib.Path(f"exported-{processor.rank}").touch()
"""


def test_ctrl_c_does_not_have_a_job_export_before_it_has_resumed(tmp_path):
    assert run_ttp(tmp_path, ROOT / "examples" / "numpy_training.py", "--steps=1", ranks=2).checkpoints
    with start_ttp(tmp_path, write(tmp_path, LOADING), ranks=2) as job:
        job.wait_for_output("loading data", 2)
        job.process.send_signal(signal.SIGINT)
        assert job.finish().code == 1
    assert not list(tmp_path.glob("exported-*"))


def test_sigterm_ends_a_set_up_without_the_wait_for_sigkill(tmp_path):
    with start_ttp(tmp_path, "--shutdown-timeout=10000", write(tmp_path, LOADING), ranks=2) as job:
        job.wait_for_output("loading data", 2)
        job.process.send_signal(signal.SIGTERM)
        assert job.finish().code == 75


def test_a_second_ctrl_c_does_not_have_standbys_export(tmp_path):
    script = """
        import pathlib, threading, ttp

        processor = ttp.Processor()
        processor.register(repair=print, save=print)
        try:
            if processor.replacement:
                print("loading data")
            else:
                processor.start([ttp.ReplicaGroup((0, 1), 2)])
            threading.Event().wait()
        finally:
            pathlib.Path(f"exported-{processor.replacement}").touch()
    """
    with start_ttp(tmp_path, "--standby", write(tmp_path, script), ranks=2) as job:
        job.wait_for_output("loading data", 2)
        job.process.send_signal(signal.SIGINT)
        job.wait_for_output("Ctrl-C now stops at once")
        job.process.send_signal(signal.SIGINT)
        assert job.finish().code == 1
    assert not (tmp_path / "exported-True").exists()
