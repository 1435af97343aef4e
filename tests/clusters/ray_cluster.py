"""A Ray cluster on this machine. It obeys lines on its input: add, remove NODE and drain NODE."""

import sys
import time

import ray
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

MEMORY = {"object_store_memory": 80 << 20}
HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 5}
head = {"num_cpus": 0, "include_dashboard": True, "dashboard_host": "127.0.0.1", "_system_config": HEALTH}
cluster = Cluster(initialize_head=True, head_node_args=head | MEMORY)
nodes = {}
try:
    for line in sys.stdin:
        match line.split():
            case ["add"]:
                node = cluster.add_node(num_cpus=1, wait=False, **MEMORY)
                nodes[node.node_id] = node
            case ["remove", name]:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
            case ["drain", name]:
                preemption = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
                ray._raylet.GcsClient(address=cluster.address).drain_node(
                    name, preemption, "preempted", int(time.time() + 600) * 1000
                )
        print("done", flush=True)
finally:
    cluster.shutdown()
