"""Works out from torchrun's flags where the nodes meet, and this node's own address."""

import os
from dataclasses import dataclass
from typing import Self

from ttp.cli.berth import Berth
from ttp.errors import UsageError
from ttp.storage.task_book import WORKER
from ttp.wire import addresses

_RENDEZVOUS_PORT, _MASTER_PORT = 29400, 29500  # torchrun's


@dataclass(frozen=True)
class Meeting:
    nodes: tuple[int, int]
    endpoint: str = ""  # empty if this node is the whole job, with a controller of its own
    may_host: bool = True  # the first controller, should the endpoint be here and free
    has_spares: bool = False  # as far as is known

    @classmethod
    def plan(
        cls,
        nodes: tuple[int, int],
        node_rank: int | None,
        controller: str | None,
        endpoint: str,
        master: tuple[str, int | None],
    ) -> Self:
        if controller:
            addresses.split_address(controller)
            return cls(nodes, controller, may_host=False)
        if endpoint and not endpoint.rpartition("]")[2].count(":"):
            endpoint = f"{endpoint}:{_RENDEZVOUS_PORT}"
        if nodes[1] == 1 and not node_rank and (not endpoint or not _is_open(endpoint)):
            return cls(nodes)
        if endpoint and not addresses.split_address(endpoint)[1]:
            raise UsageError("the other nodes could not find port 0. Give --rdzv-endpoint a port, such as 29400.")
        if endpoint:
            return cls(nodes, endpoint)
        if node_rank is None:
            raise UsageError("the nodes have nowhere to meet. Give --rdzv-endpoint, or --node-rank and --master-addr.")
        return cls(nodes, addresses.join_address(master[0], master[1] or _MASTER_PORT), may_host=node_rank == 0)

    @classmethod
    def at(cls, berth: Berth, nodes: tuple[int, int], timeout_s: float) -> Self:
        if berth.workers == 1:
            return cls(nodes)
        endpoint = berth.meet({WORKER: 1}, timeout_s)[WORKER][0]
        return cls(nodes, endpoint, may_host=berth.index == 0, has_spares=True)

    @property
    def several(self) -> bool:
        return self.nodes[1] > 1 or self.has_spares

    @property
    def host(self) -> str:
        return addresses.split_address(self.endpoint)[0]

    def local_host(self, given: str | None, interface: str | None) -> str:
        if address := addresses.chosen(given, interface):
            return address
        if not self.endpoint:
            return "127.0.0.1"
        if not self.hides_behind_loopback:
            return addresses.route_to(self.host)
        found = addresses.of_interfaces()
        found = [each for each in found if ":" not in each] or found
        if len(found) > 1:
            raise UsageError(
                f"{self.host} means loopback here, and this node has the addresses {', '.join(found)}. "
                "Choose one with --local-addr or --interface."
            )
        return found[0] if found else "127.0.0.1"

    @property
    def hides_behind_loopback(self) -> bool:
        """Debian's /etc/hosts gives a machine's own name a loopback address, which the other nodes do not mean."""
        address = addresses.resolve(self.host)[0]
        return self.several and addresses.is_loopback(address) and self.host not in (address, "localhost")

    def master(self, local_host: str, host: str, port: int | None) -> str:
        """For a script that makes its own store on rank 0."""
        if self.nodes[1] > 1:
            return f"{local_host}:{addresses.free_port(local_host)}"
        try:
            return f"{host}:{addresses.free_port('127.0.0.1', port or 0)}"
        except OSError as error:
            raise UsageError(
                f"cannot use port {port}: {os.strerror(error.errno or 0)}. Leave --master-port out to take a free one."
            ) from None


def _is_open(endpoint: str) -> bool:
    """Whether other machines could join there, as spares."""
    host, port = addresses.split_address(endpoint)
    return bool(port) and host != "localhost" and not addresses.is_loopback(addresses.resolve(host)[0])
