import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
from processes import BIN, write
from submitting import AWKWARD, SIDE_ROLE, kill_all, poll

pytestmark = pytest.mark.xdist_group("ray")


class Ray:
    def __init__(self, home):
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks cloud metadata services where it is
        self._mark = uuid.uuid4().hex
        self.env = {"HOME": str(home), "RAY_AUTH_MODE": "token"}  # It keeps its token there.
        env = self.env | {
            "RAY_TMPDIR": str(home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "GLOO_SOCKET_IFNAME": "lo",
            "TEST_MARK": self._mark,
        }
        command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
        self._process = subprocess.Popen(
            command, env=os.environ | env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def tell(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        assert "done\n" in self._process.stdout

    def node_of(self, pid):
        (node,) = {
            word.removeprefix("--node_id=")
            for parent in psutil.Process(pid).parents()
            for word in parent.cmdline()
            if word.startswith("--node_id=")
        }
        return node

    def close(self):
        processes = psutil.process_iter(["environ"])
        family = {each for each in processes if (each.info["environ"] or {}).get("TEST_MARK") == self._mark}
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(psutil.Process(self._process.pid).children(recursive=True))
        kill_all(family)
        self._process.communicate()


@pytest.fixture(scope="module")
def ray():
    home = Path(tempfile.mkdtemp(prefix="ray-"))  # A socket's path must be short.
    cluster = Ray(home)
    try:
        for _ in range(3):
            cluster.tell("add")
        yield cluster
    finally:
        cluster.close()
        shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(autouse=True)
def signed_in(ray, place):
    place.env |= ray.env


def test_a_lost_node_is_replaced_through_ray_and_one_with_notice_is_drained(ray, place, digest):
    job = place.submit("ray", *place.training("--spare-nodes=1", f"--side-role={SIDE_ROLE}"))
    with place.follow(job) as following:
        status = place.wait_for_nodes(3)
        ray.tell("remove", ray.node_of(status.ranks[0].pid))
        ray.tell("add")
        status = place.wait_for_nodes(3, incidents=1, after=status.step)
        ray.tell("drain", ray.node_of(status.ranks[1].pid))
        place.wait_for_nodes(2, incidents=2, after=status.step)
        place.hurry()
        result = following.finish()
    assert (result.code, "from step 0 to 500" in result.output) == (0, True)
    assert [each.strategy for each in place.incidents()] == ["replace", "drain"]
    logs = place.ttp("submit", "logs", job)
    started = place.check_logs(logs, digest, processes=4)
    assert f"serving as server 0 at {json.loads(started[0][0]['TTP_CLUSTER'])['server'][0]}" in logs


def test_a_cancelled_job_is_saved(ray, place):
    job = place.submit("ray", *place.training())
    step = place.wait_for_nodes(2).step
    place.ttp("submit", "cancel", job)
    poll(lambda: place.state(job) == "cancelled", "the end")
    assert place.incidents()[-1].step >= step


def test_a_failure_is_the_result_and_logs_are_fetched_from_a_directory_that_is_not_here(ray, place):
    script = write(place.directory, "import sys\nprint(sys.argv[1:])\nraise ValueError('no data')")
    output = place.ttp("submit", "ray", "--follow", f"--run-dir={place.run_dir.path}", script, *AWKWARD, code=1)
    assert "ValueError: no data" in output
    shutil.rmtree(place.run_dir.path / "submissions")  # by which it would know the directory
    logs = place.ttp("submit", "logs", output.split()[0]).splitlines()
    assert (logs[0], logs[-1]) == (f"[rank 0] {AWKWARD}", "[rank 0] ValueError: no data")


def test_an_interpreter_that_is_missing_is_named(ray, place):
    flags = ("--follow", "--python=/missing", f"--run-dir={place.run_dir.path}")
    assert "cannot run /missing" in place.ttp("submit", "ray", *flags, write(place.directory, ""), code=1)
