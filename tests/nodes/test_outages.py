"""A controller with no backup goes away, or its connections do: field case 24."""

import contextlib
import re
import signal
import socket
import sys
import threading
import time

import pytest
from chained import CHAIN, Chained
from processes import BIN, Command, variants, wait_until

from ttp.wire.credentials import Credentials


class Proxy:
    """On loopback. It can swallow all that its present connections carry, or reset them."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address, self.sockets, self._mute = f"127.0.0.1:{self._listener.getsockname()[1]}", [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(self._target)
                self.sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._mute:
                    sink.sendall(data)
            if source not in self._mute:
                sink.shutdown(socket.SHUT_RDWR)

    def swallow(self):
        self._mute = set(self.sockets)

    def reset(self):
        for each in list(self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.reset()
        self._listener.shutdown(socket.SHUT_RDWR)


class Solo(Chained):
    """A daemon, and ranks that are started by hand."""

    def __init__(self, directory, stack):
        super().__init__(directory)
        self.size, self.stack = 3, stack

    def run(self, *command, **env):
        return self.stack.enter_context(Command(self.directory, *command, env=self.env | env))

    def daemon(self, *flags):
        command = self.run(BIN / "ttp-controller", "--run-dir=run", "--world-size=3", *flags)
        command.wait_for_output("listening on")
        return command, re.search(r"listening on (\S+);", command.output)[1]

    def rank(self, rank, **env):
        return self.run(sys.executable, CHAIN, RANK=str(rank), WORLD_SIZE="3", TTP_RUN_DIR="run", **env)


@pytest.fixture
def solo(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Solo(tmp_path, stack)


@pytest.mark.parametrize(
    ("number", "seconds"), [(signal.SIGKILL, 0), *variants((signal.SIGKILL, 60), (signal.SIGSTOP, 60))]
)
def test_training_outlasts_the_controller_which_then_picks_the_job_up(solo, number, seconds):
    daemon, address = solo.daemon()
    ranks = [solo.rank(rank) for rank in range(3)]
    solo.wait_for_steps()
    solo.fail(0)
    solo.wait_for_incident(1)
    daemon.process.send_signal(number)
    until = time.monotonic() + seconds
    while solo.wait_for_steps() and time.monotonic() < until:
        pass
    solo.fail(1)  # It waits for the controller.
    wait_until(lambda: not (solo.directory / "fail-1").exists(), "the fault")
    if number == signal.SIGKILL:
        daemon, again = solo.daemon()
        assert again == address
    else:
        daemon.process.send_signal(signal.SIGCONT)
    incident = solo.wait_for_incident(2)
    assert (incident.number, incident.strategy, incident.ranks) == (2, "retry", (1,))
    solo.finish(*ranks, daemon)


@pytest.mark.thorough
def test_a_restarted_controller_finishes_a_repair_and_starts_afresh_if_the_job_died_too(solo):
    daemon, _ = solo.daemon("--strategies=replace")
    ranks = [solo.rank(rank) for rank in range(3)]
    solo.wait_for_steps()
    solo.block("repair")
    solo.kill_rank(2)
    ranks[2] = solo.rank(2)
    solo.wait_at("repair")
    daemon.process.kill(), daemon.process.wait()
    daemon, _ = solo.daemon()
    solo.unblock("repair")
    assert (solo.wait_for_incident(1).strategy, solo.incidents()[0].ranks) == ("replace", (2,))
    solo.check_commits()
    for command in (daemon, *ranks):
        command.process.kill(), command.process.wait()
    (solo.directory / "commits").unlink()
    daemon, _ = solo.daemon()
    ranks = [solo.rank(rank) for rank in range(3)]
    solo.wait_for_steps()
    solo.finish(*ranks, daemon)
    assert solo.commits()[0][0] == 1


@pytest.mark.parametrize("trouble", ["reset", *variants("swallow")])
def test_ranks_come_back_through_a_proxy_and_none_is_taken_for_dead(solo, trouble):
    daemon, address = solo.daemon()
    with contextlib.closing(Proxy(address)) as proxy:
        ranks = [solo.rank(rank, TTP_CONTROLLER=proxy.address) for rank in range(3)]
        solo.wait_for_steps()
        getattr(proxy, trouble)()
        wait_until(lambda: len(proxy.sockets) == 12, "three new connections")
        solo.fail(1)
        assert (solo.wait_for_incident(1).strategy, solo.incidents()[0].ranks) == ("retry", (1,))
        solo.finish(*ranks, daemon)


def test_ranks_give_up_on_a_controller_that_stays_away(solo):
    daemon, _ = solo.daemon("--controller-timeout=1")
    ranks = [solo.rank(rank) for rank in range(3)]
    solo.wait_for_steps()
    daemon.process.kill()
    ranks[0].wait_for_output("has had no controller for 1 s")
    solo.wait_for_steps()
    solo.fail(0)
    assert "ControllerLost" in ranks[0].finish().output


@pytest.mark.thorough
def test_spares_that_were_forked_before_a_rotation_still_work(solo):
    def issue(*flags):
        assert solo.run(BIN / "ttp", "certs", "issue", "--ca=ca", "--job=j", *flags, "creds").finish().code == 0

    assert solo.run(BIN / "ttp", "certs", "init", "ca").finish().code == 0
    issue()
    issue("--role=processor", f"--days={8 / 86400}")
    expires = Credentials(solo.directory / "creds").identity("processor").holder.expires
    flags = ["--run-dir=run", "--nproc-per-node=3", "--spares=3"]
    launcher = solo.run(BIN / "ttp", "run", *flags, CHAIN, TTP_CREDENTIALS="creds")
    solo.wait_for_steps()
    issue("--role=processor")
    wait_until(lambda: time.time() > expires.timestamp() + 2, "the first certificate to expire")
    solo.kill_rank(1)
    assert solo.wait_for_incident(1).cause == "rank 1 was killed by SIGKILL"
    solo.finish(launcher)
