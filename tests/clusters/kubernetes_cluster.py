"""A real API server and Job controller, and a stand-in for the kubelet that runs pods as local processes."""

import base64
import contextlib
import datetime
import http.server
import itertools
import json
import os
import re
import secrets
import shlex
import ssl
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
import uuid

import psutil
from processes import BIN, Command
from submitting import kill_all, poll

SERVER, KUBELET_PORT = "https://127.0.0.1:6443", 10250
PODS = "/api/v1/namespaces/default/pods"


class Kubernetes:
    def __init__(self, home):
        self.home, self.env = home, {"KUBECONFIG": str(home / "kubeconfig"), "HOME": str(home)}
        self._token, self._stack = secrets.token_hex(), contextlib.ExitStack()
        (home / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        certificate = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        self.run("openssl", "req", *certificate.split(), "-keyout", "key.pem", "-out", "certificate.pem")
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": "certificate.pem"}}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (home / "kubeconfig").write_text(json.dumps(config))
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=home / "certificate.pem"))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        self._start("etcd --data-dir=etcd --unsafe-no-fsync --log-level=error")
        self._start(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1"
            " --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 --token-auth-file=tokens"
            " --tls-cert-file=certificate.pem --tls-private-key-file=key.pem --service-account-issuer=https://test"
            " --service-account-key-file=key.pem --service-account-signing-key-file=key.pem"
        )
        poll(lambda: self._answers("/api/v1/namespaces/default"), "the API server")
        self._start(
            "kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
            " --controllers=job,deployment,replicaset,statefulset,garbagecollector,serviceaccount"
        )
        poll(lambda: self._answers("/api/v1/namespaces/default/serviceaccounts/default"), "its controllers")

    def _start(self, command):
        self._stack.enter_context(Command(self.home, *command.split()))

    def _answers(self, path):
        with contextlib.suppress(OSError):
            return self.request("GET", path)

    def run(self, *command, text=None):
        done = subprocess.run(
            command, input=text, cwd=self.home, env=os.environ | self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(SERVER + path, body and json.dumps(body).encode(), headers, method=method)
        with self._opener.open(request) as response:
            return json.load(response)

    def close(self):
        self._stack.close()


class Pod:
    """Has its command, variables, volumes, host name and address. It has no image, limits or user of its own."""

    def __init__(self, kubelet, pod, address):
        self.name, self.address, self.lines, self.mark = pod["metadata"]["name"], address, [], uuid.uuid4().hex
        self.labels, self.signalled, self.reported = pod["metadata"]["labels"], False, False
        spec, container = pod["spec"], pod["spec"]["containers"][0]
        env = {}
        for source in container.get("envFrom", ()):
            env |= {name: value.decode() for name, value in kubelet.secret(source["secretRef"]["name"]).items()}
        for variable in container.get("env", ()):
            env[variable["name"]] = self._value(kubelet, pod, variable, env)
        script = [f"echo {spec.get('hostname', self.name)} >/proc/sys/kernel/hostname", "mount -t tmpfs none /run"]
        script.append(f"mount --bind {kubelet.hosts} /etc/hosts")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            if source := kubelet.directory(volumes[mount["name"]]):
                script.append(f"mkdir -p {mount['mountPath']}; mount --bind {source} {mount['mountPath']}")
        script.append("exec " + shlex.join(_expand(word, env) for word in container["command"]))
        self.process = subprocess.Popen(
            ["unshare", "--mount", "--uts", "sh", "-ec", "\n".join(script)],
            cwd="/",
            env={"PATH": f"{BIN}:{os.defpath}:/usr/sbin", "TEST_MARK": self.mark} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _value(self, kubelet, pod, variable, env):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"fieldRef": {"fieldPath": path}}:
                table, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path).groups()
                return pod["metadata"][table][key]
            case {"secretKeyRef": {"name": name, "key": key}}:
                return kubelet.secret(name)[key].decode()
        return _expand(variable["value"], env)

    def _read(self):
        for line in self.process.stdout:
            self.lines.append((f"{datetime.datetime.now(datetime.UTC):%FT%T.%f}000Z", line))

    def family(self):
        processes = psutil.process_iter(["environ"])
        return [each for each in processes if (each.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def kill(self):
        kill_all(self.family())


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


class Kubelet(threading.Thread):
    def __init__(self, cluster, directory):
        super().__init__(daemon=True)
        self.pods, self.hosts, self.volume = {}, directory / "hosts", directory / "volume"
        self._cluster, self._directory, self._stopping = cluster, directory, threading.Event()
        self._addresses = (f"127.0.1.{number}" for number in itertools.count(2))
        self.volume.mkdir()
        self.hosts.write_text("127.0.0.1 localhost\n")
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", KUBELET_PORT), self._log_handler())
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cluster.home / "certificate.pem", cluster.home / "key.pem")
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
        }
        cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": status})
        self.start()

    def secret(self, name):
        data = self._cluster.request("GET", f"/api/v1/namespaces/default/secrets/{name}")["data"]
        return {key: base64.b64decode(value) for key, value in data.items()}

    def directory(self, volume):
        if "secret" not in volume:
            return "persistentVolumeClaim" in volume and self.volume
        (directory := self._directory / uuid.uuid4().hex).mkdir()
        for name, value in self.secret(volume["secret"]["secretName"]).items():
            (directory / name).write_bytes(value)
        return directory

    def running(self, component):
        pods = [pod for pod in list(self.pods.values()) if pod.process.poll() is None]
        return [pod for pod in pods if pod.labels.get("app.kubernetes.io/component") == component]

    def run(self):
        while not self._stopping.wait(0.2):
            for pod in self._cluster.request("GET", PODS)["items"]:
                with contextlib.suppress(urllib.error.HTTPError):  # It has been deleted meanwhile.
                    self._sync(pod, f"{PODS}/{pod['metadata']['name']}")

    def _sync(self, pod, path):
        metadata, request = pod["metadata"], self._cluster.request
        own = self.pods.get(metadata["uid"])
        if own is None and "deletionTimestamp" not in metadata:
            address = next(self._addresses)
            self._publish_names(pod, address)
            request("POST", f"{path}/binding", {"metadata": {"name": metadata["name"]}, "target": {"name": "node"}})
            self.pods[metadata["uid"]] = Pod(self, pod, address)
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            request("PATCH", f"{path}/status", {"status": status})
        elif own and (code := own.process.poll()) is not None and not own.reported:
            own.kill()
            own.reader.join()
            # The Job controller waits ten seconds from the time that is given here.
            finished = f"{datetime.datetime.now(datetime.UTC) - datetime.timedelta(minutes=1):%FT%TZ}"
            ending = {"terminated": {"exitCode": code if code >= 0 else 128 - code, "finishedAt": finished}}
            container = {"name": pod["spec"]["containers"][0]["name"], "state": ending}
            status = {"phase": "Failed" if code else "Succeeded", "conditions": [], "containerStatuses": [container]}
            request("PATCH", f"{path}/status", {"status": status})
            own.reported = True
        elif "deletionTimestamp" in metadata and (own is None or own.reported):
            request("DELETE", f"{path}?gracePeriodSeconds=0")
        elif "deletionTimestamp" in metadata and not own.signalled:
            own.process.terminate()
            own.signalled = True

    def _publish_names(self, pod, address):
        """As the cluster's DNS would."""
        spec, labels = pod["spec"], pod["metadata"]["labels"]
        names = [spec.get("hostname", pod["metadata"]["name"])]
        for service in self._cluster.request("GET", "/api/v1/namespaces/default/services")["items"]:
            name = service["metadata"]["name"]
            if service["spec"].get("selector", {"": ""}).items() <= labels.items():
                headless = service["spec"]["clusterIP"] == "None"
                names += (
                    [f"{names[0]}.{name}"] * (spec.get("subdomain") == name) if headless else [f"{name}.default.svc"]
                )
        others = [line for line in self.hosts.read_text().splitlines() if line.split()[1] not in names]
        self.hosts.write_text("".join(f"{line}\n" for line in (*others, *(f"{address} {name}" for name in names))))

    def _log_handler(self):
        pods = self.pods

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                url = urllib.parse.urlsplit(self.path)
                query, name = dict(urllib.parse.parse_qsl(url.query)), url.path.split("/")[3]
                (pod,) = (each for each in list(pods.values()) if each.name == name)
                lines = [(moment, line) for moment, line in pod.lines if moment[:19] >= query.get("sinceTime", "")[:19]]
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(f"{at} " * ("timestamps" in query) + line for at, line in lines).encode())

            def log_message(self, *_):
                pass

        return Handler

    def close(self):
        self._stopping.set()
        self.join()
        for pod in self.pods.values():
            pod.kill()
            pod.process.wait()
            print(f"--- {pod.name}", "".join(line for _, line in pod.lines), sep="\n")
        self._server.shutdown()
        self._server.server_close()
        self._cluster.run("kubectl", "delete", "jobs,deployments,statefulsets,nodes", "--all", "--wait=false")
        self._cluster.run("kubectl", "delete", "pods", "--all", "--force", "--wait=false")
        poll(lambda: not self._cluster.request("GET", PODS)["items"], "the pods to go")
