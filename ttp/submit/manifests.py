"""A job's Kubernetes objects."""

import base64
import math
from collections.abc import Sequence
from typing import Any

from ttp.core.messages import REQUEUE_EXIT_CODE
from ttp.storage.task_book import WORKER
from ttp.submit.bundle import ARCHIVE, JOB, Bundle
from ttp.submit.description import Resources
from ttp.submit.endings import FAILED_EXIT_CODE
from ttp.submit.scheduler import task_command

LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"
INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
_BUNDLE = "/run/ttp"
_LOST_NODE_S = 30  # in place of five minutes, before its pods are evicted

Manifest = dict[str, Any]


def objects(bundle: Bundle) -> list[Manifest]:
    job = bundle.job
    # A Secret, as the job's variables may be.
    files = _object(bundle, "v1", "Secret", bundle.name) | {
        "immutable": True,
        "stringData": {JOB: bundle.text()},
        "data": {ARCHIVE: base64.b64encode(bundle.archive).decode()},
    }
    names = _object(bundle, "v1", "Service", bundle.name) | {
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {LABEL: bundle.name}}
    }
    roles = [_job(bundle, name, role.count, role) for name, role in job.side_roles.items()]
    return [files, *[names] * bool(roles), *roles, _job(bundle, WORKER, job.workers, job.node)]


def errand(bundle: Bundle, name: str, arguments: Sequence[str]) -> Manifest:
    """A pod that runs one ttp command."""
    command = [bundle.job.python or "python3", "-P", "-m", "ttp", *arguments]
    return _object(bundle, "v1", "Pod", name) | {"spec": _pod(bundle, command, Resources())}


def _object(bundle: Bundle, version: str, kind: str, name: str, labels: dict[str, str] | None = None) -> Manifest:
    metadata: Manifest = {"name": name} | ({"namespace": bundle.job.namespace} if bundle.job.namespace else {})
    metadata["labels"] = {"app.kubernetes.io/name": "ttp", LABEL: bundle.name, **(labels or {})}
    return {"apiVersion": version, "kind": kind, "metadata": metadata}


def _job(bundle: Bundle, role: str, count: int, resources: Resources) -> Manifest:
    job, name = bundle.job, f"{bundle.name}-{role}"
    queue = {"kueue.x-k8s.io/queue-name": job.queue} if job.queue else {}
    manifest = _object(bundle, "batch/v1", "Job", name, {ROLE_LABEL: role, **queue})
    labels = {key: value for key, value in manifest["metadata"]["labels"].items() if key not in queue}
    pod = _pod(bundle, task_command(job.python or "python3", _BUNDLE, role), resources)
    container = pod["containers"][0]
    container["volumeMounts"] += [{"name": "ttp", "mountPath": _BUNDLE}, {"name": "shm", "mountPath": "/dev/shm"}]
    pod["volumes"] += [
        {"name": "ttp", "secret": {"secretName": bundle.name}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},  # for data loaders
    ]
    if role == WORKER:
        container["env"] = [_field("TTP_TASK_HOST", "status.podIP")]
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
        preference = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]}
        pod["affinity"] = {"podAntiAffinity": preference}
    else:  # A name in DNS, which passes to the pod that replaces it.
        index = _field("TTP_ROLE_INDEX", f"metadata.annotations['{INDEX_LABEL}']")
        container["env"] = [index, {"name": "TTP_TASK_HOST", "value": f"{name}-$(TTP_ROLE_INDEX).{bundle.name}"}]
        pod["subdomain"] = bundle.name
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [REQUEUE_EXIT_CODE]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [FAILED_EXIT_CODE]}},
    ]
    manifest["spec"] = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimitPerIndex": job.max_replacements,  # so that the delay grows only with one pod's own failures
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return manifest


def _pod(bundle: Bundle, command: Sequence[str], resources: Resources) -> Manifest:
    job = bundle.job
    claims = list(dict.fromkeys(volume.partition(":")[0] for volume in job.volume))
    limits = {"memory": resources.memory and f"{resources.memory_mib}Mi", "nvidia.com/gpu": resources.gpus}
    container = {
        "name": "ttp",
        "image": job.image,
        "command": [word.replace("$", "$$") for word in command],  # Kubernetes expands $(NAME).
        "envFrom": [{"secretRef": {"name": name}} for name in job.secret],
        "resources": _given({"requests": _given({"cpu": resources.cpus}), "limits": _given(limits)}),
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": f"claim-{claims.index(claim)}", "mountPath": path}
            for claim, _, path in (volume.partition(":") for volume in job.volume)
        ],
    }
    lost = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_S}
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": math.ceil(job.grace),
        "serviceAccountName": job.service_account,
        "nodeSelector": job.node_selector,
        "tolerations": [{"key": f"node.kubernetes.io/{why}", **lost} for why in ("not-ready", "unreachable")],
        "containers": [_given(container)],
        "volumes": [{"name": f"claim-{i}", "persistentVolumeClaim": {"claimName": c}} for i, c in enumerate(claims)],
    }
    # The variables of a Service called ttp would pass for settings.
    return _given(pod) | {"enableServiceLinks": False}


def _field(name: str, path: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _given(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}
