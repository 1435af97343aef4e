"""DDP on hosts in network namespaces. Each ends with the bits of plain torchrun."""

import re

import pytest
from chained import Chained
from processes import BIN, SCRIPTS, Command, wait_until

from ttp.torch.mirror import Mirror

QUICK = {"TTP_SILENCE_TIMEOUT": "3", "TTP_HEARTBEAT_INTERVAL": "0.25"}


def start(rig, network, count, *flags, arguments=(), env=QUICK):
    hosts = [network.add(f"n{number}") for number in range(count)]
    command = [BIN / "ttp", "run", "--run-dir=run", "--nnodes=2", "--nproc-per-node=2", *flags]
    script = [rig.script, rig.directory, *arguments]
    return hosts, [
        host.start(rig.directory, *command, f"--rdzv-endpoint={hosts[0].address}", f"--node-rank={n}", *script, env=env)
        for n, host in enumerate(hosts)
    ]


@pytest.mark.parametrize("lost", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_node_is_lost_with_its_ranks_its_launcher_and_its_controller(rig, network, lost):
    """Field case 16. The lost ranks' private state comes from the other node."""
    rig.allow(5)
    hosts, launchers = start(rig, network, 3)
    wait_until((rig.directory / "held-5").exists, "step 5")
    Chained(rig.directory).wait_for_backups(2)
    network.power_off(hosts[lost]) if lost else hosts[lost].kill()
    rig.allow(100)
    results = [launcher.finish() for number, launcher in enumerate(launchers) if number != lost]
    assert ([result.code for result in results], rig.results()) == ([0, 0], rig.expected())
    (incident,) = results[0].incidents
    assert (incident["strategy"], incident["inexact"], incident["ranks"]) == ("replace", "", [2 * lost, 2 * lost + 1])
    assert incident["steps_redone"] <= 1


@pytest.mark.thorough
def test_state_takes_the_interface_that_was_named_and_may_be_slow(rig, network):
    """Field case 13. The replacement's transfer outlasts every timeout."""
    rig.allow(11)
    env = QUICK | {"TTP_PHASE_TIMEOUT": "2"}
    hosts, launchers = start(rig, network, 3, "--interface=eth2", "--hang-timeout=600", env=env)
    wait_until((rig.directory / "held-11").exists, "step 11")
    Chained(rig.directory).wait_for_backups(2)
    network.throttle(hosts[2], "3mbit")
    hosts[1].kill()
    rig.allow(100)
    wait_until(
        lambda: (
            "first step" in Chained(rig.directory).operate(hosts[0], "status").get("detail", "first step")
            or Chained(rig.directory).incidents()
        ),
        "the transfer",
    )
    network.throttle(hosts[2], "10gbit")
    result = launchers[0].finish()
    assert (result.code, launchers[2].finish().code, rig.results()) == (0, 0, rig.expected())
    (incident,) = result.incidents
    assert (incident["strategy"], incident["route"]) == ("replace", "from 10.2.0.1 to 10.2.0.3")
    assert incident["phases_s"]["restore"] > 2
    assert incident["transferred"] > 1.2e6 and 0 < incident["transfer_rate"] < 3e6 / 8
    assert re.search(r"[\d.]+ MB moved, at [\d.]+ kB/s from 10.2.0.1 to 10.2.0.3", result.output)


@pytest.mark.thorough
def test_under_plain_torchrun_a_fault_is_repaired_in_process(rig, network):
    host, reference = network.add("localhost"), rig.expected()
    with Command(rig.directory, *host.enter, BIN / "ttp-controller", "--run-dir=run", "--world-size=4") as daemon:
        daemon.wait_for_output("listening on")
        torchrun = [BIN / "torchrun"]
        script = [SCRIPTS / "rig.py", rig.directory, "--fault=lose:2:5:backward"]
        flags = ["--nproc-per-node=4", "--master-addr=127.0.0.1"]
        assert host.start(rig.directory, *torchrun, *flags, *script, env={"TTP_RUN_DIR": "run"}).finish().code == 0
        result = daemon.finish()
    assert (result.code, [each["strategy"] for each in result.incidents], rig.results()) == (0, ["retry"], reference)


@pytest.mark.parametrize("each", [1, 2, 3, 8])
def test_private_state_always_has_a_copy_on_another_node(each):
    for nodes in range(2, 7):
        for rank in range(nodes * each):
            assert any(holder // each != rank // each for holder in Mirror(rank, nodes * each)._holders)


@pytest.mark.thorough
def test_a_node_is_lost_with_shards_that_have_no_replica(sharded, network):
    """They come from the snapshots that its ranks have lodged with the other node."""
    sharded.allow(5)
    hosts, launchers = start(sharded, network, 3, arguments=["--layout=fsdp", "--snapshot-every=2"])
    wait_until((sharded.directory / "held-5").exists, "step 5")
    Chained(sharded.directory).wait_for_backups(2)
    hosts[0].kill()
    sharded.allow(100)
    results = [launcher.finish() for launcher in launchers[1:]]
    assert ([result.code for result in results], sharded.results()) == ([0, 0], sharded.expected("--layout=fsdp"))
    assert [(each["strategy"], each["step"], each["inexact"]) for each in results[0].incidents] == [("reload", 4, "")]
