"""Host names, ports, and which of this machine's addresses others can reach."""

import ipaddress
import os
import socket

from ttp.errors import UsageError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdecimal()) or len(port) > 5 or int(port) > 65535:
        raise UsageError(f"{address!r} is not an address. Write it as HOST:PORT, such as 127.0.0.1:29400.")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> list[str]:
    """IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot find the host {host!r}: {error}. Check its name, or give its address.") from None
    return [str(each[4][0]) for each in sorted(found, key=lambda each: each[0] != socket.AF_INET)]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_local(host: str) -> bool:
    address = resolve(host)[0]
    with socket.socket(_family(address)) as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            return False
    return True


def route_to(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    address = resolve(host)[0]
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))
        except OSError as error:
            raise UsageError(f"there is no route to {host}: {error.strerror}. Check the address.") from None
        return str(probe.getsockname()[0])


def of_interfaces(name: str | None = None) -> list[str]:
    """IPv4 first. With no name, those of all interfaces that are up, but for loopback."""
    import psutil  # The commands that only parse an address need not wait for it.

    up = {each for each, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        each.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for interface, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == family and "%" not in each.address
        if interface == name or (name is None and interface in up and not is_loopback(each.address))
    ]


def chosen(host: str | None = None, interface: str | None = None) -> str | None:
    """This machine's address, if a flag or the environment names one."""
    if not (host or interface):
        host, interface = os.environ.get("TTP_LOCAL_ADDR"), os.environ.get("TTP_INTERFACE")
    if host and not is_local(host):
        raise UsageError(f"{host} is not an address of this machine. Correct --local-addr or TTP_LOCAL_ADDR.")
    if not (host or interface):
        return None
    found = resolve(host) if host else of_interfaces(interface)
    if not found:
        raise UsageError(f"there is no interface {interface!r} with an address. Correct --interface or TTP_INTERFACE.")
    return found[0]


def free_port(host: str, port: int = 0) -> int:
    with socket.create_server((host, port), family=_family(host)) as probe:
        return int(probe.getsockname()[1])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
