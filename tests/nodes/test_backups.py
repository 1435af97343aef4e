"""The leader is killed or frozen in every phase: field case 17, and the reference's `backup-takes-over`."""

import re
import signal

import pytest
from processes import BIN, variants, wait_until


class Daemons:
    """Three, each on a host of its own. The launchers' controllers stay out of it."""

    def __init__(self, job):
        self.job, self.by_address = job, {}
        hosts = [job.network.add(f"c{number}") for number in range(3)]
        self.first = self.start(hosts[0], "--world-size=3", f"--listen={hosts[0].address}:0", "--backups=0")
        for host in hosts[1:]:
            self.start(host, f"--backup-of={self.first}")

    def start(self, host, *flags):
        command = host.start(self.job.directory, BIN / "ttp-controller", "--run-dir=run", *flags, env=self.job.env)
        command.wait_for_output("listening on")
        address = re.search(r"listening on (\S+);", command.output)[1]
        self.by_address[address] = host, command
        return address

    def depose(self, number):
        """Returns what brings the number of backups back to two."""
        old = self.job.wait_for_backups(2)[0]
        host, command = self.by_address[old]
        command.process.send_signal(number)
        new = wait_until(lambda: (address := self.job.run_dir.live_address()) != old and address, "a takeover")

        def restore():
            self.job.wait_for_backups(1, without=[old])
            if number is signal.SIGKILL:
                del self.by_address[old]
                self.start(host, f"--backup-of={new}")
            else:
                command.process.send_signal(signal.SIGCONT)
            assert self.job.wait_for_backups(2)[0] == new

        return restore


@pytest.mark.parametrize("number", [signal.SIGKILL, *variants(signal.SIGSTOP)])
def test_a_backup_finishes_whatever_the_leader_was_doing(job, number):
    daemons, nodes = Daemons(job), [job.network.add(f"n{index}") for index in range(3)]
    job.size, job.flags = 3, ["--nnodes=3", f"--rdzv-endpoint={daemons.first}"]
    job.block("set-up")
    for node in nodes:
        job.launch(node)

    def strike_at(place):
        job.wait_at(place)
        restore = daemons.depose(number)
        job.unblock(place)
        job.wait_for_steps()
        restore()

    strike_at("set-up")
    daemons.depose(number)()  # while it is idle
    assert job.incidents() == []

    places = ["stop", "set-up", "rebuild", "repair", "rollback", "resume"]
    for count, place in enumerate(places, start=1):
        job.block(place)
        job.kill_rank(count % 3)
        strike_at(place)
        incident = job.wait_for_incident(count)
        assert (incident.number, incident.strategy, incident.ranks) == (count, "replace", (count % 3,))
        assert incident.steps_redone <= 1

    paused_at = job.operate(nodes[0], "pause")["step"]
    daemons.depose(number)()
    assert job.operate(nodes[0], "save")["step"] == max(job.commits())[0] == paused_at
    job.operate(nodes[0], "continue")
    job.wait_for_steps()
    job.block("reload")
    job.fail(1, "corrupt")
    strike_at("reload")
    assert (job.wait_for_incident(7).strategy, job.incidents()[-1].step) == ("reload", paused_at)

    job.block("save"), job.block("rename")  # of the last checkpoint
    (job.directory / "finish").touch()
    for place in ("save", "rename"):
        job.wait_at(place)
        restore = daemons.depose(number)
        restore()
        job.unblock(place)
    job.finish(*nodes, *(command for _, command in daemons.by_address.values()))
    assert len(job.incidents()) == 7
    assert max(job.run_dir.checkpoints.iterdir()).name == f"step-{job.commits()[-1][0]:09d}"


def test_a_frozen_leader_wakes_in_mid_repair_and_is_not_obeyed(job):
    daemons, node = Daemons(job), job.network.add("n0")
    job.size, job.flags = 3, ["--nproc-per-node=3", f"--controller={daemons.first}"]
    job.launch(node)
    job.wait_for_steps()
    job.block("repair")
    job.kill_rank(1)
    job.wait_at("repair")
    restore = daemons.depose(signal.SIGSTOP)
    job.kill_rank(2)  # The old leader hears of this first when it wakes, and would replace the rank again.
    job.unblock("repair")
    job.wait_for_incident(1)
    pids = [(job.directory / f"pid-{rank}").read_text() for rank in range(3)]
    restore()
    job.wait_for_steps()
    assert [(job.directory / f"pid-{rank}").read_text() for rank in range(3)] == pids
    job.finish(node)
    assert [incident.ranks for incident in job.incidents()] == [(1, 2)]
