"""No kubelet or container engine takes part; see `Pod`."""

import json
import urllib.request

import pytest
import yaml
from chained import CHAIN, ENV, Chained
from kubernetes_cluster import Kubelet, Kubernetes
from processes import BIN, ROOT, Command, write
from submitting import AWKWARD, SIDE_ROLE, poll

from ttp.storage.run_dir import RunDir

pytestmark = pytest.mark.xdist_group("kubernetes")
FLAGS = ("kubernetes", "--image=registry.example/ttp:1", "--volume=shared:/mnt")
SECRET = "0123456789abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    kubernetes.run("kubectl", "create", "secret", "generic", "own", f"--from-literal=TTP_SECRET={SECRET}")
    yield kubernetes
    kubernetes.close()


@pytest.fixture
def kubelet(cluster, place):
    stand_in = Kubelet(cluster, place.directory)
    place.env |= cluster.env
    place.run_dir = RunDir(stand_in.volume / "run")
    yield stand_in
    stand_in.close()


def pod_of(kubelet, pid):
    (pod,) = (pod for pod in kubelet.running("worker") if pid in [process.pid for process in pod.family()])
    return pod


def test_the_api_server_accepts_a_dry_run_with_every_flag_and_keeps_its_text(cluster, place):
    script = write(place.directory, "")
    flags = ["--nnodes=64", "--spare-nodes=2", "--gpus=8", "--cpus=96", "--memory=1.5T", "--queue=team", "--name=no"]
    flags += ["--secret=own", "--node-selector=size=1e3", "--namespace=default", "--python=/opt/$(HOME)/python"]
    flags += ["--volume=shared:/data", "--service-account=trainer", f"--side-role={SIDE_ROLE}", "--env=A=$(B)"]
    text = place.ttp("submit", *FLAGS, "--dry-run", "--run-dir=/mnt/run", *flags, script, *AWKWARD)
    answer = cluster.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", "-oyaml", text=text)
    secret, _, _, workers = yaml.safe_load_all(answer)
    assert json.loads(next(yaml.safe_load_all(text))["stringData"]["job.json"])["job"]["arguments"] == AWKWARD
    pod = workers["spec"]["template"]["spec"]
    assert (workers["spec"]["completions"], pod["nodeSelector"], secret["kind"]) == (66, {"size": "1e3"}, "Secret")
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "1536Gi", "nvidia.com/gpu": "8"}
    assert pod["containers"][0]["command"][0] == "/opt/$$(HOME)/python"


def test_pods_train_through_a_loss_and_a_preemption_of_them_all(kubelet, place, digest):
    job = place.submit(*FLAGS, *place.training("--spare-nodes=1", f"--side-role={SIDE_ROLE}", run_dir="/mnt/run"))
    with place.follow(job) as following:
        status = place.wait_for_nodes(3)
        pod_of(kubelet, status.ranks[0].pid).kill()
        place.wait_for_nodes(3, incidents=1, after=status.step)
        for pod in kubelet.running("worker"):
            pod.process.terminate()
        saved = poll(lambda: [each for each in place.incidents() if each.strategy == "save"], "the save")[0]
        place.hurry()
        result = following.finish()
    assert (result.code, f"trained from step {saved.step} to 500" in result.output) == (0, True)
    assert (place.incidents()[0].strategy, result.output.count("incident 1: node")) == ("replace", 1)
    logs = place.ttp("submit", "logs", job)  # through a pod, as /mnt/run is not here
    started = place.check_logs(logs, digest, processes=5)
    (server,) = json.loads(started[0][0]["TTP_CLUSTER"])["server"]
    assert server.startswith(f"{job}-server-0.{job}:") and f"serving as server 0 at {server}" in logs
    poll(lambda: not kubelet.running("server") and not kubelet.running("worker"), "all pods to end")


def test_a_failure_fails_the_job_and_cancelling_removes_its_objects(cluster, kubelet, place):
    script = write(place.directory, "raise ValueError('no data')")
    output = place.ttp("submit", *FLAGS, "--follow", "--nnodes=2", "--run-dir=/mnt/run", script, code=1)
    assert ("ValueError: no data" in output, len(kubelet.pods)) == (True, 2)
    place.ttp("submit", "cancel", job := output.split()[0])
    assert job not in cluster.run("kubectl", "get", "jobs,secrets,services")
    assert place.state(job) == "failed"


def test_the_charts_controllers_pass_the_restricted_policy_and_hand_over_when_evicted(cluster, kubelet, place):
    chart, policy = ROOT / "deploy" / "helm" / "ttp-controller", "pod-security.kubernetes.io/enforce"
    values = ["--set=image=ttp,worldSize=2,claim=shared,secret=own,mountPath=/mnt,runDir=/mnt/run"]
    values += [
        "--set=settings.page_listen=127.0.0.1:0,settings.keep_checkpoints=1000000,settings.strategies={replace,save}"
    ]
    cluster.run("helm", "lint", "--strict", chart, *values)
    cluster.run("kubectl", "label", "namespace", "default", f"{policy}=restricted")
    job = Chained(place.directory)
    job.run_dir, job.size = place.run_dir, 2
    try:
        cluster.run("helm", "install", "llama", chart, *values)
        job.wait_for_backups(2)
        (first,) = kubelet.running("first")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://{first.address}:29401/healthz").read() == b"leader\n"
        mounts = f"mount --bind {kubelet.volume} /mnt; mount --bind {kubelet.hosts} /etc/hosts"
        run = [BIN / "ttp", "run", "--nproc-per-node=2", "--run-dir=/mnt/run", "--controller=llama.default.svc:29400"]
        command = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh", *run, CHAIN]
        with Command(place.directory, *command, env=ENV | {"TTP_SECRET": SECRET}) as launcher:
            job.wait_for_steps()
            cluster.run("kubectl", "delete", "pod", "llama-0", "--wait=false")
            assert first.process.wait() == 0
            job.kill_rank(1)
            assert job.wait_for_incident(1).strategy == "replace"
            job.finish(launcher)
        assert all("message" in json.loads(line) for _, line in first.lines)
    finally:
        cluster.run("helm", "uninstall", "llama", "--ignore-not-found")
        cluster.run("kubectl", "label", "namespace", "default", f"{policy}-")
