"""How nodes find each other, and what is refused before any training."""

import json

from processes import BIN, wait_until, write

SECRET = {"TTP_SECRET": "a test's own secret, long enough"}
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


def test_a_script_without_ttp_gets_torchruns_environment_on_each_node(network, tmp_path):
    hosts, script = [network.add("a"), network.add("b")], write(tmp_path, SHOW)
    flags = ["--run-dir=run", "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[1].address}"]
    commands = [
        host.start(tmp_path, BIN / "ttp", "run", *flags, f"--node-rank={1 - n}", script) for n, host in enumerate(hosts)
    ]
    results = [command.finish() for command in commands]
    shown = [json.loads(line) for result in results for line in result.output.splitlines() if line.startswith("{")]
    names = "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"
    assert sorted("".join(env[name] for name in names) for env in shown) == ["000422", "110422", "201422", "311422"]
    assert {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in shown} == {(hosts[1].address, shown[0]["MASTER_PORT"])}
    assert [result.code for result in results] == [0, 0]


def test_a_range_of_nodes_starts_with_those_that_come_and_a_secret_does_for_credentials(job):
    job.env |= SECRET
    job.size, hosts = 2, [job.network.add(f"n{number}") for number in range(3)]
    job.flags = ["--nnodes=2:4", f"--rdzv-endpoint={hosts[0].address}", "--rdzv-conf=last_call_timeout=0.2"]
    for host in hosts[:2]:
        job.launch(host)
    job.wait_for_steps()
    job.launch(hosts[2]).wait_for_output("node n2 has joined as a spare")
    assert job.operate(hosts[2], "drain", "--node=n1")["ok"]
    assert sorted(job.wait_for_steps()) == ["n0", "n2"]
    assert "min_ranks is 2" in job.operate(hosts[2], "drain", "--rank=0", "--shrink")["error"]
    job.finish(*hosts)
    assert not job.run_dir.credentials.exists()


def test_a_node_that_does_not_fit_is_refused_and_the_job_waits_for_one_that_does(job):
    job.size, (first, second) = 2, [job.network.add(f"n{number}") for number in range(2)]
    job.env |= SECRET
    job.flags = ["--nnodes=2", f"--rdzv-endpoint={first.address}"]
    job.launch(first).wait_for_output("this is node n0")
    # The same path, with another file system behind it.
    hidden = (
        f"mount -t tmpfs none {job.run_dir.path} && exec {BIN}/ttp run --run-dir=run {' '.join(job.flags)} {__file__}"
    )
    unshared = second.start(job.directory, "unshare", "--mount", "sh", "-c", hidden, env=job.env)
    misfit = job.launch(second, "--nproc-per-node=2").finish()
    assert (misfit.code, "has world size 4" in misfit.output) == (2, True)
    for flags, text in (
        (["--rdzv-id=another"], "has --rdzv-id 'none'"),
        (["--run-dir=elsewhere"], "other credentials"),
    ):
        job.env["TTP_SECRET"] += "!" * (text == "other credentials")
        stranger = job.launch(second, *flags).finish()
        assert (stranger.code, text in stranger.output) == (2, True)
    job.env |= SECRET
    assert (unshared.finish().code, "does not share" in unshared.output) == (2, True)
    job.launch(second)
    job.wait_for_steps()
    job.finish(first, second)


def test_a_node_gives_up_if_the_others_never_come(job):
    host = job.network.add("n0")
    job.flags = ["--nnodes=2", f"--rdzv-endpoint={host.address}", "--rdzv-conf=join_timeout=1"]
    result = job.launch(host).finish()
    assert (result.code, "not all nodes came within 1 s" in result.output) == (1, True)


def test_launchers_take_over_from_a_daemon_on_the_first_node(job):
    job.size, hosts = 2, [job.network.add(f"n{number}") for number in range(2)]
    listen = f"--listen={hosts[0].address}:29400"
    daemon = hosts[0].start(
        job.directory, BIN / "ttp-controller", "--run-dir=run", "--world-size=2", listen, env=job.env
    )
    daemon.wait_for_output("listening on")
    job.flags = ["--nnodes=2", f"--rdzv-endpoint={hosts[0].address}"]
    for host in hosts:
        job.launch(host)
    job.wait_for_backups(2)
    job.wait_for_steps()
    daemon.process.kill()
    job.kill_rank(1)
    assert job.wait_for_incident(1).strategy == "replace"
    assert wait_until(lambda: job.operate(hosts[1], "status")["term"], "the status") > 1
    job.finish(*hosts)


def test_max_restarts_brings_all_nodes_together_again(network, tmp_path):
    script = """
        import os, signal, sys, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if os.environ["RANK"] == "0":  # It ends only once the other node is back, at the old controller.
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                open("deaf", "w").close()
            while not os.path.exists("go" if os.environ["RANK"] == "0" else "deaf"):
                time.sleep(0.01)
            sys.exit(1)
    """
    hosts, script = [network.add("a"), network.add("b")], write(tmp_path, script)
    flags = ["--run-dir=run", "--nnodes=2", f"--rdzv-endpoint={hosts[0].address}", "--max-restarts=1"]
    commands = [
        host.start(tmp_path, BIN / "ttp", "run", *flags, f"--node-rank={n}", script) for n, host in enumerate(hosts)
    ]
    commands[1].wait_for_output("waiting to join")
    (tmp_path / "go").touch()
    assert [command.finish().code for command in commands] == [0, 0]
