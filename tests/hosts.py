"""Hosts in network namespaces, on bridges of their own. Nothing in them can reach any other address."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from processes import Command, wait_until

NOWHERE = "02:00:00:00:00:ff"


class Host:
    def __init__(self, name, number):
        self.name, self.number, self.commands = name, number, []
        # It holds the namespaces, and ends when its input does.
        self._keeper = subprocess.Popen(["unshare", "--net", "--uts", "cat"], stdin=subprocess.PIPE)
        wait_until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n", "a namespace")
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts"]
        self.shell(f"echo {name} > /proc/sys/kernel/hostname; ip link set lo up")

    @property
    def pid(self):
        return self._keeper.pid

    @property
    def address(self):
        return f"10.1.0.{self.number}"

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def start(self, directory, *arguments, env=None):
        env = {"GLOO_SOCKET_IFNAME": ""} | (env or {})
        self.commands.append(Command(directory, *self.enter, *arguments, env=env))
        return self.commands[-1]

    def kill(self):
        """Everything at once. Its kernel still ends the connections."""
        family = [process for command in self.commands for process in command.family()]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)

    def close(self):
        for command in self.commands:
            print(f"--- {self.name}")
            command.__exit__()
        self._keeper.stdin.close()
        self._keeper.wait()


class Network:
    """Each host is 10.1.0.N on eth1, and 10.2.0.N on eth2."""

    def __init__(self):
        if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
            pytest.skip("needs unshare, nsenter and ip")
        probe = "ip link add name va type veth peer name vb && ip link add name br type bridge"
        if subprocess.run(["unshare", "--net", "--uts", "sh", "-c", probe], capture_output=True).returncode:
            pytest.skip("network namespaces with veth pairs and bridges are not permitted here")
        self.hosts, self._switch = [], Host("switch", 0)
        self._switch.shell("for n in 1 2; do ip link add name br$n type bridge; ip link set br$n up; done")

    def add(self, name):
        host = Host(name, len(self.hosts) + 1)
        self.hosts.append(host)
        port = f"port$n-{host.number}"
        self._switch.shell(
            f"for n in 1 2; do ip link add name {port} type veth peer name eth$n netns {host.pid}; "
            f"ip link set {port} master br$n up; done"
        )
        host.shell(f"for n in 1 2; do ip addr add 10.$n.0.{host.number}/24 dev eth$n; ip link set eth$n up; done")
        return host

    def cut(self, side, *, one_way=False):
        """What these hosts send to the others is silently lost, and unless `one_way`, what comes back too."""
        others = [host for host in self.hosts if host not in side]
        for senders, receivers in [(side, others)] + [(others, side)] * (not one_way):
            for host in senders:
                host.shell("; ".join(f"ip neigh replace {to.address} lladdr {NOWHERE} dev eth1" for to in receivers))

    def heal(self):
        for host in self.hosts:
            host.shell("ip neigh flush dev eth1 nud all")

    def throttle(self, host, rate):
        """What comes to it on eth2."""
        self._switch.shell(f"tc qdisc replace dev port2-{host.number} root tbf rate {rate} burst 64k latency 100ms")

    def power_off(self, host):
        """Nobody hears of it."""
        self.cut([host])
        host.kill()

    def close(self):
        for host in (*self.hosts, self._switch):
            host.close()
